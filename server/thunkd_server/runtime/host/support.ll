; What host executables link against, besides the pool and the C library: the built-in steps of
; executable/host_abi.py, and the conversions that LLVM calls where a CPU has no instruction for them.

define void @thunkd_resolve(ptr %bases, ptr %references, ptr %addresses, i64 %count) {
entry:
  br label %test
test:
  %index = phi i64 [ 0, %entry ], [ %next, %resolve ]
  %finished = icmp eq i64 %index, %count
  br i1 %finished, label %done, label %resolve
resolve:
  %reference.at = getelementptr %Reference, ptr %references, i64 %index
  %reference = load %Reference, ptr %reference.at
  %allocation = extractvalue %Reference %reference, 0
  %offset = extractvalue %Reference %reference, 1
  %base.at = getelementptr ptr, ptr %bases, i64 %allocation
  %base = load ptr, ptr %base.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %address.at = getelementptr ptr, ptr %addresses, i64 %index
  store ptr %address, ptr %address.at
  %next = add i64 %index, 1
  br label %test
done:
  ret void
}

; One block's part of a copy or a memset: its offset, its destination and its length.
%Part = type { i64, ptr, i64 }

define internal %Part @part(ptr %arguments, i32 %block) alwaysinline {
  %fields = load { ptr, ptr, i64 }, ptr %arguments
  %whole = extractvalue { ptr, ptr, i64 } %fields, 1
  %bytes = extractvalue { ptr, ptr, i64 } %fields, 2
  %wide = zext i32 %block to i64
  %offset = mul i64 %wide, $BLOCK_BYTES
  %destination = getelementptr i8, ptr %whole, i64 %offset
  %left = sub i64 %bytes, %offset
  %length = call i64 @llvm.umin.i64(i64 %left, i64 $BLOCK_BYTES)
  %one = insertvalue %Part poison, i64 %offset, 0
  %two = insertvalue %Part %one, ptr %destination, 1
  %three = insertvalue %Part %two, i64 %length, 2
  ret %Part %three
}

define void @thunkd_copy(ptr %arguments, i32 %block, ptr %local) {
  %part = call %Part @part(ptr %arguments, i32 %block)
  %offset = extractvalue %Part %part, 0
  %destination = extractvalue %Part %part, 1
  %length = extractvalue %Part %part, 2
  %whole = load ptr, ptr %arguments
  %source = getelementptr i8, ptr %whole, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %destination, ptr %source, i64 %length, i1 false)
  ret void
}

declare ptr @wmemset(ptr, i32, i64)

define void @thunkd_fill(ptr %arguments, i32 %block, ptr %local) {
entry:
  %part = call %Part @part(ptr %arguments, i32 %block)
  %destination = extractvalue %Part %part, 1
  %length = extractvalue %Part %part, 2
  %argument = load i64, ptr %arguments
  %pattern = trunc i64 %argument to i32
  %rotated = call i32 @llvm.fshl.i32(i32 %pattern, i32 %pattern, i32 8)
  %one.byte = icmp eq i32 %pattern, %rotated
  br i1 %one.byte, label %bytes, label %words
bytes:
  %byte = trunc i32 %pattern to i8
  call void @llvm.memset.p0.i64(ptr %destination, i8 %byte, i64 %length, i1 false)
  ret void
words:
  %count = lshr i64 %length, 2
  %filled = call ptr @wmemset(ptr %destination, i32 %pattern, i64 %count)
  ret void
}

define float @__extendhfsf2(half %x) {
  %stored = bitcast half %x to i16
  %bits = sext i16 %stored to i32
  %sign = and i32 %bits, u0x80000000
  %magnitude = and i32 %bits, u0x7FFF
  %moved = shl i32 %magnitude, 13
  %unscaled = bitcast i32 %moved to float
  %scaled = fmul float %unscaled, 0x46F0000000000000  ; 2^112, the difference of the exponent biases
  %finite = bitcast float %scaled to i32
  %special = or i32 %moved, u0x7F800000
  %is.special = icmp uge i32 %magnitude, u0x7C00
  %unsigned = select i1 %is.special, i32 %special, i32 %finite
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define double @__extendhfdf2(half %x) {
  %single = call float @__extendhfsf2(half %x)
  %result = fpext float %single to double
  ret double %result
}

; Shifts right, rounding to nearest even.
define internal i32 @shift_rounding(i32 %bits, i32 %by) alwaysinline {
  %kept = lshr i32 %bits, %by
  %odd = and i32 %kept, 1
  %unit = shl i32 1, %by
  %dropped = sub i32 %unit, 1
  %under.half = lshr i32 %dropped, 1
  %bias = add i32 %under.half, %odd
  %biased = add i32 %bits, %bias
  %result = lshr i32 %biased, %by
  ret i32 %result
}

define internal i16 @with_sign(i32 %magnitude, float %of) alwaysinline {
  %bits = bitcast float %of to i32
  %high = lshr i32 %bits, 16
  %sign = and i32 %high, u0x8000
  %signed = or i32 %magnitude, %sign
  %result = trunc i32 %signed to i16
  ret i16 %result
}

define half @__truncsfhf2(float %x) {
  %absolute = call float @llvm.fabs.f32(float %x)
  %bits = bitcast float %absolute to i32
  %rebiased = sub i32 %bits, u0x38000000
  %rounded = call i32 @shift_rounding(i32 %rebiased, i32 13)
  %normal = call i32 @llvm.umin.i32(i32 %rounded, i32 u0x7C00)
  %aligned = fadd float %absolute, 0.5  ; the ulp of this sum is the unit of a subnormal half
  %aligned.bits = bitcast float %aligned to i32
  %subnormal = sub i32 %aligned.bits, u0x3F000000
  %is.small = icmp ult i32 %bits, u0x38800000
  %number = select i1 %is.small, i32 %subnormal, i32 %normal
  %is.nan = fcmp uno float %x, %x
  %magnitude = select i1 %is.nan, i32 u0x7E00, i32 %number
  %stored = call i16 @with_sign(i32 %magnitude, float %x)
  %result = bitcast i16 %stored to half
  ret half %result
}

; It returns a half, which is passed in the same register: LLVM would convert a bfloat by calling this very function.
define half @__truncsfbf2(float %x) {
  %absolute = call float @llvm.fabs.f32(float %x)
  %bits = bitcast float %absolute to i32
  %number = call i32 @shift_rounding(i32 %bits, i32 16)
  %is.nan = fcmp uno float %x, %x
  %magnitude = select i1 %is.nan, i32 u0x7FC0, i32 %number
  %stored = call i16 @with_sign(i32 %magnitude, float %x)
  %result = bitcast i16 %stored to half
  ret half %result
}

; Rounding to odd first keeps a second rounding, to a narrower type, correct.
define internal float @round_to_odd(double %x) {
  %nearest = fptrunc double %x to float
  %back = fpext float %nearest to double
  %absolute = call double @llvm.fabs.f64(double %x)
  %back.absolute = call double @llvm.fabs.f64(double %back)
  %went.up = fcmp ogt double %back.absolute, %absolute
  %inexact = fcmp one double %back, %x
  %bits = bitcast float %nearest to i32
  %excess = zext i1 %went.up to i32
  %truncated = sub i32 %bits, %excess
  %sticky = zext i1 %inexact to i32
  %odd = or i32 %truncated, %sticky
  %result = bitcast i32 %odd to float
  ret float %result
}

define half @__truncdfhf2(double %x) {
  %single = call float @round_to_odd(double %x)
  %result = call half @__truncsfhf2(float %single)
  ret half %result
}

define half @__truncdfbf2(double %x) {
  %single = call float @round_to_odd(double %x)
  %result = call half @__truncsfbf2(float %single)
  ret half %result
}
