// A handler for the host and for GPUs: it rotates a vector by `shift` places, as numpy.roll does.
//
//   g++ -std=c++17 -O2 -shared -fPIC -I "$(python -c 'import jax; print(jax.ffi.include_dir())')" \
//       rotate.cc -o librotate.so

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

using Vector = ffi::BufferR1<ffi::F32>;
using Stream = struct CUstream_st*;

// Finding the driver's functions at run time lets this file build without the CUDA toolkit.
template <typename Function>
static Function* Driver(const char* name) {
  using GetProcAddress = int(const char*, void**, int, uint64_t, int*);
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = nullptr;
  reinterpret_cast<GetProcAddress*>(dlsym(library, "cuGetProcAddress_v2"))(name, &function, 12000, 0, nullptr);
  return reinterpret_cast<Function*>(function);
}

template <typename Copy>
static ffi::Error Rotate(Vector x, Vector y, int64_t shift, Copy copy) {
  // A client chooses the shapes and the attributes, so a handler checks all that it relies on.
  const int64_t size = x.element_count();
  if (y.element_count() != x.element_count() || shift < 0 || shift > size) {
    return ffi::Error::InvalidArgument("expected vectors of one size, and a shift within them");
  }
  if (x.typed_data() == y.typed_data()) {
    return ffi::Error::InvalidArgument("a vector cannot be rotated in place");
  }
  const bool copied = copy(y.typed_data() + shift, x.typed_data(), size - shift) &&
                      copy(y.typed_data(), x.typed_data() + size - shift, shift);
  return copied ? ffi::Error::Success() : ffi::Error::Internal("a copy failed");
}

static ffi::Error OnHost(Vector x, ffi::Result<Vector> y, int64_t shift) {
  return Rotate(x, *y, shift, [](float* to, const float* from, int64_t count) {
    std::copy_n(from, count, to);
    return true;
  });
}

static ffi::Error OnGpu(Stream stream, Vector x, ffi::Result<Vector> y, int64_t shift) {
  static auto* copy = Driver<int(void*, const void*, size_t, Stream)>("cuMemcpyDtoDAsync");
  return Rotate(x, *y, shift, [&](float* to, const float* from, int64_t count) {
    return count == 0 || copy(to, from, count * sizeof(float), stream) == 0;
  });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(RotateOnHost, OnHost,
                              ffi::Ffi::Bind().Arg<Vector>().Ret<Vector>().Attr<int64_t>("shift"));

// It only puts work on the stream, so it declares itself fit for a CUDA graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    RotateOnGpu, OnGpu,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Arg<Vector>().Ret<Vector>().Attr<int64_t>("shift"),
    {ffi::Traits::kCmdBufferCompatible});
