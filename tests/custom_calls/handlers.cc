// Handlers that show what they were given. They share one build with the example, which takes seconds.

#include <cstring>
#include <sstream>
#include <thread>

#include "../../examples/custom_calls/rotate.cc"

using Words = ffi::Result<ffi::BufferR1<ffi::U32>>;

// The low half of each operand's address.
static ffi::Error AddressesOnHostImpl(ffi::RemainingArgs arrays, Words words) {
  for (size_t i = 0; i < arrays.size(); ++i) {
    words->typed_data()[i] = reinterpret_cast<uintptr_t>(arrays.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  return ffi::Error::Success();
}

static ffi::Error AddressesOnGpuImpl(Stream stream, ffi::RemainingArgs arrays, Words words) {
  static auto* fill = Driver<int(void*, unsigned, size_t, Stream)>("cuMemsetD32Async");
  for (size_t i = 0; i < arrays.size(); ++i) {
    fill(words->typed_data() + i, reinterpret_cast<uintptr_t>(arrays.get<ffi::AnyBuffer>(i)->untyped_data()), 1, stream);
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(AddressesOnHost, AddressesOnHostImpl,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::BufferR1<ffi::U32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    AddressesOnGpu, AddressesOnGpuImpl,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().RemainingArgs().Ret<ffi::BufferR1<ffi::U32>>(),
    {ffi::Traits::kCmdBufferCompatible});

// The example without its trait, by way of scratch memory.
static ffi::Error UnfitImpl(Stream stream, ffi::ScratchAllocator allocator, Vector x, ffi::Result<Vector> y, int64_t shift) {
  static auto* copy = Driver<int(void*, const void*, size_t, Stream)>("cuMemcpyDtoDAsync");
  void* scratch = allocator.Allocate(x.size_bytes()).value();
  ffi::Error error = OnGpu(stream, x, y, shift);
  copy(scratch, y->untyped_data(), x.size_bytes(), stream);
  copy(y->untyped_data(), scratch, x.size_bytes(), stream);
  return error;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(RotateUnfit, UnfitImpl,
                              ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Ctx<ffi::ScratchAllocator>()
                                  .Arg<Vector>().Ret<Vector>().Attr<int64_t>("shift"));

// Fails with a message that lists its attributes.
static ffi::Error DescribeImpl(ffi::Result<ffi::AnyBuffer>, float f, int8_t small, bool flag, std::string_view text,
                               ffi::Span<const int32_t> list, ffi::Span<const double> same,
                               ffi::Span<const uint8_t> many, ffi::Dictionary inner) {
  std::ostringstream out;
  out << f << ' ' << int{small} << ' ' << flag << ' ' << text;
  for (auto value : list) out << ' ' << value;
  for (auto value : same) out << ' ' << value;
  out << ' ' << many.size() << ' ' << int{many.back()};
  out << ' ' << *inner.get<uint64_t>("big") << ' ' << *inner.get<float>("infinite");
  return ffi::Error::Internal(out.str());
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Describe, DescribeImpl,
                              ffi::Ffi::Bind().Ret<ffi::AnyBuffer>().Attr<float>("f").Attr<int8_t>("small")
                                  .Attr<bool>("flag").Attr<std::string_view>("text")
                                  .Attr<ffi::Span<const int32_t>>("list").Attr<ffi::Span<const double>>("same")
                                  .Attr<ffi::Span<const uint8_t>>("many").Attr<ffi::Dictionary>("inner"));

// Copies the bytes of each operand into the result at its position, on another thread. Further results stay unwritten.
static ffi::Future CopyImpl(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  ffi::Promise promise;
  ffi::Future future(promise);
  std::thread([=]() mutable {
    for (size_t i = 0; i < operands.size(); ++i) {
      auto from = *operands.get<ffi::AnyBuffer>(i);
      std::memmove((*results.get<ffi::AnyBuffer>(i))->untyped_data(), from.untyped_data(), from.size_bytes());
    }
    promise.SetAvailable();
  }).detach();
  return future;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(CopyBytes, CopyImpl, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

// The example, as if it had been built against another release of the headers.
template <int major_version, int minor_version>
static XLA_FFI_Error* ReportVersion(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* error = RotateOnHost(frame);
  auto& version = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->api_version;
  version.major_version = major_version;
  version.minor_version = minor_version;
  return error;
}

extern "C" {
XLA_FFI_Error* Version0_0(XLA_FFI_CallFrame* frame) { return ReportVersion<0, 0>(frame); }
XLA_FFI_Error* Version0_1(XLA_FFI_CallFrame* frame) { return ReportVersion<0, 1>(frame); }
XLA_FFI_Error* Version0_7(XLA_FFI_CallFrame* frame) { return ReportVersion<0, 7>(frame); }
XLA_FFI_Error* Version1_2(XLA_FFI_CallFrame* frame) { return ReportVersion<1, 2>(frame); }

// Whether a function table has the size and the version of these headers.
bool MatchesHeaders(const XLA_FFI_Api* api) {
  return api->struct_size == XLA_FFI_Api_STRUCT_SIZE && api->api_version.major_version == XLA_FFI_API_MAJOR &&
         api->api_version.minor_version == XLA_FFI_API_MINOR;
}
}
