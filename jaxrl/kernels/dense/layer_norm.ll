; For `matmuls.ll`: LayerNorm along the rows of a matrix, forward and backward.
; `x` and `delta` have rows of whole vectors. The padding of `x` is 0, and the scale's hides `delta`'s.

define internal void @normalize(%Place %x, %Place %scale, %Place %shift, %Place %inverse_std, %Place %output, i64 %rows, i64 %columns, %Vector %floor) {
entry:
  %x.data = extractvalue %Place %x, 0
  %x.stride = extractvalue %Place %x, 1
  %scale.data = extractvalue %Place %scale, 0
  %shift.data = extractvalue %Place %shift, 0
  %inverse_std.data = extractvalue %Place %inverse_std, 0
  %inverse_std.stride = extractvalue %Place %inverse_std, 1
  %output.data = extractvalue %Place %output, 0
  %output.stride = extractvalue %Place %output, 1
  %count = trunc i64 %columns to i32
  %size = uitofp i64 %columns to float
  %share = fdiv float 1.0, %size
  br label %each
each:
  %index = phi i64 [0, %entry], [%next, %advance]
  %x.offset = mul i64 %index, %x.stride
  %xs = getelementptr float, ptr %x.data, i64 %x.offset
  %output.offset = mul i64 %index, %output.stride
  %outputs = getelementptr float, ptr %output.data, i64 %output.offset
  br label %add
add:
  %k = phi i64 [0, %each], [%next_k, %add]
  %sum = phi %Vector [zeroinitializer, %each], [%next_sum, %add]
  %squares = phi %Vector [zeroinitializer, %each], [%next_squares, %add]
  %term.at = getelementptr float, ptr %xs, i64 %k
  %term = load %Vector, ptr %term.at, align 4
  %next_sum = fadd %Vector %sum, %term
  %next_squares = call %Vector @llvm.fmuladd(%Vector %term, %Vector %term, %Vector %squares)
  %next_k = add i64 %k, $width
  %adds_more = icmp ult i64 %next_k, %columns
  br i1 %adds_more, label %add, label %moments
moments:
  %total = call reassoc float @llvm.vector.reduce.fadd(float -0.0, %Vector %next_sum)
  %total_square = call reassoc float @llvm.vector.reduce.fadd(float -0.0, %Vector %next_squares)
  %mean = fmul float %total, %share
  %mean_square = fmul float %total_square, %share
  %squared_mean = fmul float %mean, %mean
  %difference = fsub float %mean_square, %squared_mean
  %is_negative = fcmp olt float %difference, 0.0
  %variance = select i1 %is_negative, float 0.0, float %difference
  %widened = fadd float %variance, $epsilon
  %std = call float @llvm.sqrt(float %widened)
  %factor = fdiv float 1.0, %std
  %factor.offset = mul i64 %index, %inverse_std.stride
  %factor.at = getelementptr float, ptr %inverse_std.data, i64 %factor.offset
  store float %factor, ptr %factor.at
  %mean.lane = insertelement %Vector poison, float %mean, i32 0
  %means = shufflevector %Vector %mean.lane, %Vector poison, <$width x i32> zeroinitializer
  %factor.lane = insertelement %Vector poison, float %factor, i32 0
  %factors = shufflevector %Vector %factor.lane, %Vector poison, <$width x i32> zeroinitializer
  br label %apply
apply:
  %j = phi i64 [0, %moments], [%next_j, %apply]
  %first = trunc i64 %j to i32
  %mask = call %Mask @llvm.get.active.lane.mask(i32 %first, i32 %count)
  %x.at = getelementptr float, ptr %xs, i64 %j
  %raw = load %Vector, ptr %x.at, align 4
  %centred = fsub %Vector %raw, %means
  %standardized = fmul %Vector %centred, %factors
  store %Vector %standardized, ptr %x.at, align 4
  %scale.at = getelementptr float, ptr %scale.data, i64 %j
  %scales = call %Vector @llvm.masked.load(ptr %scale.at, i32 4, %Mask %mask, %Vector zeroinitializer)
  %shift.at = getelementptr float, ptr %shift.data, i64 %j
  %shifts = call %Vector @llvm.masked.load(ptr %shift.at, i32 4, %Mask %mask, %Vector zeroinitializer)
  %shifted = call %Vector @llvm.fmuladd(%Vector %standardized, %Vector %scales, %Vector %shifts)
  %is_below = fcmp olt %Vector %shifted, %floor
  %y = select %Mask %is_below, %Vector %floor, %Vector %shifted
  %output.at = getelementptr float, ptr %outputs, i64 %j
  store %Vector %y, ptr %output.at, align 4
  %next_j = add i64 %j, $width
  %applies_more = icmp ult i64 %next_j, %columns
  br i1 %applies_more, label %apply, label %advance
advance:
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %rows
  br i1 %has_more, label %each, label %done
done:
  ret void
}

; With g = delta * scale and z standardised: delta = (g - mean(g) - z * mean(g * z)) * inverse_std.
; The rows of `sums` take in delta * z, delta and the new delta. They start at 0, unless `continues`.
define internal void @normalize_vjp(%Place %standardized, %Place %scale, %Place %sums, %Place %inverse_std, %Place %delta, i64 %rows, i64 %columns, i1 %continues) {
entry:
  %z.data = extractvalue %Place %standardized, 0
  %z.stride = extractvalue %Place %standardized, 1
  %scale.data = extractvalue %Place %scale, 0
  %of_scale.data = extractvalue %Place %sums, 0
  %sums.stride = extractvalue %Place %sums, 1
  %of_shift.data = getelementptr float, ptr %of_scale.data, i64 %sums.stride
  %of_bias.data = getelementptr float, ptr %of_shift.data, i64 %sums.stride
  %inverse_std.data = extractvalue %Place %inverse_std, 0
  %inverse_std.stride = extractvalue %Place %inverse_std, 1
  %delta.data = extractvalue %Place %delta, 0
  %delta.stride = extractvalue %Place %delta, 1
  %count = trunc i64 %columns to i32
  %size = uitofp i64 %columns to float
  %share = fdiv float -1.0, %size
  br i1 %continues, label %each, label %clear
clear:
  %i = phi i64 [0, %entry], [%next_i, %clear]
  %of_scale.zero = getelementptr float, ptr %of_scale.data, i64 %i
  store %Vector zeroinitializer, ptr %of_scale.zero, align 4
  %of_shift.zero = getelementptr float, ptr %of_shift.data, i64 %i
  store %Vector zeroinitializer, ptr %of_shift.zero, align 4
  %of_bias.zero = getelementptr float, ptr %of_bias.data, i64 %i
  store %Vector zeroinitializer, ptr %of_bias.zero, align 4
  %next_i = add i64 %i, $width
  %clears_more = icmp ult i64 %next_i, %columns
  br i1 %clears_more, label %clear, label %each
each:
  %index = phi i64 [0, %entry], [0, %clear], [%next, %advance]
  %z.offset = mul i64 %index, %z.stride
  %zs = getelementptr float, ptr %z.data, i64 %z.offset
  %delta.offset = mul i64 %index, %delta.stride
  %deltas = getelementptr float, ptr %delta.data, i64 %delta.offset
  br label %add
add:
  %k = phi i64 [0, %each], [%next_k, %add]
  %sum = phi %Vector [zeroinitializer, %each], [%next_sum, %add]
  %products = phi %Vector [zeroinitializer, %each], [%next_products, %add]
  %first = trunc i64 %k to i32
  %mask = call %Mask @llvm.get.active.lane.mask(i32 %first, i32 %count)
  %z.at = getelementptr float, ptr %zs, i64 %k
  %z = call %Vector @llvm.masked.load(ptr %z.at, i32 4, %Mask %mask, %Vector zeroinitializer)
  %scale.at = getelementptr float, ptr %scale.data, i64 %k
  %scales = call %Vector @llvm.masked.load(ptr %scale.at, i32 4, %Mask %mask, %Vector zeroinitializer)
  %d.at = getelementptr float, ptr %deltas, i64 %k
  %d = load %Vector, ptr %d.at, align 4
  %of_scale.at = getelementptr float, ptr %of_scale.data, i64 %k
  %of_scale = load %Vector, ptr %of_scale.at, align 4
  %next_of_scale = call %Vector @llvm.fmuladd(%Vector %d, %Vector %z, %Vector %of_scale)
  store %Vector %next_of_scale, ptr %of_scale.at, align 4
  %of_shift.at = getelementptr float, ptr %of_shift.data, i64 %k
  %of_shift = load %Vector, ptr %of_shift.at, align 4
  %next_of_shift = fadd %Vector %of_shift, %d
  store %Vector %next_of_shift, ptr %of_shift.at, align 4
  %g = fmul %Vector %d, %scales
  store %Vector %g, ptr %d.at, align 4
  %next_sum = fadd %Vector %sum, %g
  %next_products = call %Vector @llvm.fmuladd(%Vector %g, %Vector %z, %Vector %products)
  %next_k = add i64 %k, $width
  %adds_more = icmp ult i64 %next_k, %columns
  br i1 %adds_more, label %add, label %means
means:
  %total = call reassoc float @llvm.vector.reduce.fadd(float -0.0, %Vector %next_sum)
  %total_product = call reassoc float @llvm.vector.reduce.fadd(float -0.0, %Vector %next_products)
  %offset = fmul float %total, %share
  %slope = fmul float %total_product, %share
  %factor.offset = mul i64 %index, %inverse_std.stride
  %factor.at = getelementptr float, ptr %inverse_std.data, i64 %factor.offset
  %factor = load float, ptr %factor.at
  %offset.lane = insertelement %Vector poison, float %offset, i32 0
  %offsets = shufflevector %Vector %offset.lane, %Vector poison, <$width x i32> zeroinitializer
  %slope.lane = insertelement %Vector poison, float %slope, i32 0
  %slopes = shufflevector %Vector %slope.lane, %Vector poison, <$width x i32> zeroinitializer
  %factor.lane = insertelement %Vector poison, float %factor, i32 0
  %factors = shufflevector %Vector %factor.lane, %Vector poison, <$width x i32> zeroinitializer
  br label %apply
apply:
  %j = phi i64 [0, %means], [%next_j, %apply]
  %start = trunc i64 %j to i32
  %inside = call %Mask @llvm.get.active.lane.mask(i32 %start, i32 %count)
  %z.again.at = getelementptr float, ptr %zs, i64 %j
  %z.again = call %Vector @llvm.masked.load(ptr %z.again.at, i32 4, %Mask %inside, %Vector zeroinitializer)
  %g.at = getelementptr float, ptr %deltas, i64 %j
  %g.again = load %Vector, ptr %g.at, align 4
  %centred = fadd %Vector %g.again, %offsets
  %projected = call %Vector @llvm.fmuladd(%Vector %z.again, %Vector %slopes, %Vector %centred)
  %pulled = fmul %Vector %projected, %factors
  store %Vector %pulled, ptr %g.at, align 4
  %of_bias.at = getelementptr float, ptr %of_bias.data, i64 %j
  %of_bias = load %Vector, ptr %of_bias.at, align 4
  %next_of_bias = fadd %Vector %of_bias, %pulled
  store %Vector %next_of_bias, ptr %of_bias.at, align 4
  %next_j = add i64 %j, $width
  %applies_more = icmp ult i64 %next_j, %columns
  br i1 %applies_more, label %apply, label %advance
advance:
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %rows
  br i1 %has_more, label %each, label %done
done:
  ret void
}
