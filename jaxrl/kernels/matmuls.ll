; For `handler.ll`: a block is a list of matmuls, which `matmuls.py` writes into the first argument.
; That file fills in the names with a dollar sign, and repeats each line that has a row in its names.

%Vector = type <$width x float>
%Mask = type <$width x i1>
; Element (i, j) is at offset + i * row_stride + j * column_stride in the buffer.
%Matrix = type { i32, i32, i32, i32 }             ; buffer, offset, row_stride, column_stride
; result = finish(start + left @ right, gate). Only `left` has a column stride other than 1.
%Matmul = type { %Matrix, %Matrix, %Matrix, %Matrix, %Matrix, [5 x i32] }
%Place = type { ptr, i64, i64 }                   ; data, row_stride, column_stride

; Buffers are [copy, number], and count through the arguments and then the results.
define internal ptr @buffer(ptr %frame, i64 %index) {
  %count.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 2
  %count = load i64, ptr %count.at
  %args.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %is_arg = icmp ult i64 %index, %count
  %list.at = select i1 %is_arg, ptr %args.at, ptr %results.at
  %list = load ptr, ptr %list.at
  %skipped = select i1 %is_arg, i64 0, i64 %count
  %place = sub i64 %index, %skipped
  %buffer.at = getelementptr ptr, ptr %list, i64 %place
  %buffer = load ptr, ptr %buffer.at
  ret ptr %buffer
}

define internal i64 @length(ptr %buffer, i64 %axis) {
  %dims.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 5
  %dims = load ptr, ptr %dims.at
  %length.at = getelementptr i64, ptr %dims, i64 %axis
  %length = load i64, ptr %length.at
  ret i64 %length
}

define internal i64 @field(ptr %fields, i64 %index) {
  %field.at = getelementptr i32, ptr %fields, i64 %index
  %field = load i32, ptr %field.at
  %wide = zext i32 %field to i64
  ret i64 %wide
}

; In place of the table, buffer 0 is the thread's scratch memory.
define internal %Place @locate(ptr %frame, i64 %copy, ptr %scratch, ptr %matmul, i64 %which) {
  %matrix = getelementptr %Matrix, ptr %matmul, i64 %which
  %index = call i64 @field(ptr %matrix, i64 0)
  %offset = call i64 @field(ptr %matrix, i64 1)
  %row_stride = call i64 @field(ptr %matrix, i64 2)
  %column_stride = call i64 @field(ptr %matrix, i64 3)
  %buffer = call ptr @buffer(ptr %frame, i64 %index)
  %size = call i64 @length(ptr %buffer, i64 1)
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %skipped = mul i64 %copy, %size
  %of_copy = getelementptr float, ptr %data, i64 %skipped
  %is_scratch = icmp eq i64 %index, 0
  %base = select i1 %is_scratch, ptr %scratch, ptr %of_copy
  %corner = getelementptr float, ptr %base, i64 %offset
  %place.1 = insertvalue %Place poison, ptr %corner, 0
  %place.2 = insertvalue %Place %place.1, i64 %row_stride, 1
  %place.3 = insertvalue %Place %place.2, i64 %column_stride, 2
  ret %Place %place.3
}

; The table is [block, matmul, field], and serves every copy.
define internal i64 @count_blocks(ptr %frame) {
  %table = call ptr @buffer(ptr %frame, i64 0)
  %first = call ptr @buffer(ptr %frame, i64 1)
  %per_copy = call i64 @length(ptr %table, i64 0)
  %copies = call i64 @length(ptr %first, i64 0)
  %blocks = mul i64 %per_copy, %copies
  ret i64 %blocks
}

define internal void @compute_block(ptr %frame, i64 %number, ptr %panel) {
start:
  %table = call ptr @buffer(ptr %frame, i64 0)
  %per_copy = call i64 @length(ptr %table, i64 0)
  %count = call i64 @length(ptr %table, i64 1)
  %data.at = getelementptr %Buffer, ptr %table, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %copy = udiv i64 %number, %per_copy
  %block = urem i64 %number, %per_copy
  %skipped = mul i64 %block, %count
  %matmuls = getelementptr %Matmul, ptr %data, i64 %skipped
  br label %each
each:
  %index = phi i64 [0, %start], [%next, %each]
  %matmul = getelementptr %Matmul, ptr %matmuls, i64 %index
  call void @multiply(ptr %frame, i64 %copy, ptr %matmul, ptr %panel)
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %done
done:
  ret void
}

; Copies a vector's width of `right` into a panel, which stays in the cache for all rows of `left`.
; Rows of the result are whole vectors, so only loads need a mask.
define internal void @multiply(ptr %frame, i64 %copy, ptr %matmul, ptr %panel) {
entry:
  %sizes = getelementptr %Matmul, ptr %matmul, i32 0, i32 5
  %rows = call i64 @field(ptr %sizes, i64 0)
  %columns = call i64 @field(ptr %sizes, i64 1)
  %depth = call i64 @field(ptr %sizes, i64 2)
  %start_columns = call i64 @field(ptr %sizes, i64 3)
  %finish = call i64 @field(ptr %sizes, i64 4)
  %left = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 0)
  %right = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 1)
  %start = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 2)
  %gate = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 3)
  %result = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 4)
  br label %test
test:
  %column = phi i64 [0, %entry], [%next_column, %finished]
  %exists = icmp ult i64 %column, %columns
  br i1 %exists, label %strip, label %done
strip:
  %mask = call %Mask @llvm.get.active.lane.mask(i64 %column, i64 %columns)
  %start_mask = call %Mask @llvm.get.active.lane.mask(i64 %column, i64 %start_columns)
  %right.data = extractvalue %Place %right, 0
  %right.stride = extractvalue %Place %right, 1
  %right.strip = getelementptr float, ptr %right.data, i64 %column
  %start.data = extractvalue %Place %start, 0
  %start.stride = extractvalue %Place %start, 1
  %start.strip = getelementptr float, ptr %start.data, i64 %column
  %gate.data = extractvalue %Place %gate, 0
  %gate.stride = extractvalue %Place %gate, 1
  %gate.strip = getelementptr float, ptr %gate.data, i64 %column
  %result.data = extractvalue %Place %result, 0
  %result.stride = extractvalue %Place %result, 1
  %result.strip = getelementptr float, ptr %result.data, i64 %column
  %left.data = extractvalue %Place %left, 0
  %left.stride = extractvalue %Place %left, 1
  %left.step = extractvalue %Place %left, 2
  %last_row = sub i64 %rows, 1
  br label %pack
pack:
  %packed = phi i64 [0, %strip], [%next_packed, %pack]
  %source.offset = mul i64 %packed, %right.stride
  %source = getelementptr float, ptr %right.strip, i64 %source.offset
  %part = call %Vector @llvm.masked.load(ptr %source, i32 4, %Mask %mask, %Vector zeroinitializer)
  %target = getelementptr %Vector, ptr %panel, i64 %packed
  store %Vector %part, ptr %target, align 16
  %next_packed = add i64 %packed, 1
  %packs_more = icmp ult i64 %next_packed, %depth
  br i1 %packs_more, label %pack, label %tile
tile:
  ; Rows beyond the last one repeat it.
  %first = phi i64 [0, %pack], [%next_first, %store]
  %wanted.$row = add i64 %first, $row
  %row.$row = call i64 @llvm.umin(i64 %wanted.$row, i64 %last_row)
  %left.offset.$row = mul i64 %row.$row, %left.stride
  %left.$row = getelementptr float, ptr %left.data, i64 %left.offset.$row
  %start.offset.$row = mul i64 %row.$row, %start.stride
  %start.at.$row = getelementptr float, ptr %start.strip, i64 %start.offset.$row
  %start.$row = call %Vector @llvm.masked.load(ptr %start.at.$row, i32 4, %Mask %start_mask, %Vector zeroinitializer)
  br label %add
add:
  %k = phi i64 [0, %tile], [%next_k, %add]
  %along = phi i64 [0, %tile], [%next_along, %add]
  %sum.$row = phi %Vector [%start.$row, %tile], [%next_sum.$row, %add]
  %factors.at = getelementptr %Vector, ptr %panel, i64 %k
  %factors = load %Vector, ptr %factors.at, align 16
  %scalar.at.$row = getelementptr float, ptr %left.$row, i64 %along
  %scalar.$row = load float, ptr %scalar.at.$row
  %lane.$row = insertelement %Vector poison, float %scalar.$row, i32 0
  %splat.$row = shufflevector %Vector %lane.$row, %Vector poison, <$width x i32> zeroinitializer
  %next_sum.$row = call %Vector @llvm.fmuladd(%Vector %splat.$row, %Vector %factors, %Vector %sum.$row)
  %next_along = add i64 %along, %left.step
  %next_k = add i64 %k, 1
  %adds_more = icmp ne i64 %next_k, %depth
  br i1 %adds_more, label %add, label %store
store:
  %result.offset.$row = mul i64 %row.$row, %result.stride
  %result.at.$row = getelementptr float, ptr %result.strip, i64 %result.offset.$row
  store %Vector %next_sum.$row, ptr %result.at.$row, align 4
  %next_first = add i64 %first, $height
  %has_rows = icmp ult i64 %next_first, %rows
  br i1 %has_rows, label %tile, label %finished
finished:
  call void @finish(i64 %finish, i64 %rows, ptr %result.strip, i64 %result.stride, ptr %gate.strip, i64 %gate.stride, i64 %column, i64 %columns)
  %next_column = add i64 %column, $width
  br label %test
done:
  ret void
}

; Applies an activation, or multiplies by its slope where it has given `gate`. NaN stays NaN.
define internal void @finish(i64 %kind, i64 %rows, ptr %strip, i64 %stride, ptr %gates, i64 %gate_stride, i64 %column, i64 %columns) {
entry:
  %mask = call %Mask @llvm.get.active.lane.mask(i64 %column, i64 %columns)
  %is_linear = icmp eq i64 %kind, 0
  br i1 %is_linear, label %done, label %each
each:
  %index = phi i64 [0, %entry], [%next, %store]
  %offset = mul i64 %index, %stride
  %x.at = getelementptr float, ptr %strip, i64 %offset
  %x = load %Vector, ptr %x.at, align 4
  switch i64 %kind, label %slope [i64 1, label %relu  i64 2, label %tanh]
relu:
  %is_negative = fcmp olt %Vector %x, zeroinitializer
  %rectified = select %Mask %is_negative, %Vector zeroinitializer, %Vector %x
  br label %store
tanh:
  ; t P(t^2) / Q(t^2), fitted on [0, 8] to a relative error of 7e-9, and kept within [-1, 1].
  %is_high = fcmp ogt %Vector %x, splat (float 8.0)
  %lowered = select %Mask %is_high, %Vector splat (float 8.0), %Vector %x
  %is_low = fcmp olt %Vector %lowered, splat (float -8.0)
  %t = select %Mask %is_low, %Vector splat (float -8.0), %Vector %lowered
  %square = fmul %Vector %t, %t
  %p3 = call %Vector @llvm.fmuladd(%Vector %square, %Vector $p4, %Vector $p3)
  %p2 = call %Vector @llvm.fmuladd(%Vector %square, %Vector %p3, %Vector $p2)
  %p1 = call %Vector @llvm.fmuladd(%Vector %square, %Vector %p2, %Vector $p1)
  %p0 = call %Vector @llvm.fmuladd(%Vector %square, %Vector %p1, %Vector $p0)
  %q3 = call %Vector @llvm.fmuladd(%Vector %square, %Vector $q4, %Vector $q3)
  %q2 = call %Vector @llvm.fmuladd(%Vector %square, %Vector %q3, %Vector $q2)
  %q1 = call %Vector @llvm.fmuladd(%Vector %square, %Vector %q2, %Vector $q1)
  %q0 = call %Vector @llvm.fmuladd(%Vector %square, %Vector %q1, %Vector $q0)
  %odd = fmul %Vector %t, %p0
  %ratio = fdiv %Vector %odd, %q0
  %is_over = fcmp ogt %Vector %ratio, splat (float 1.0)
  %capped = select %Mask %is_over, %Vector splat (float 1.0), %Vector %ratio
  %is_under = fcmp olt %Vector %capped, splat (float -1.0)
  %squashed = select %Mask %is_under, %Vector splat (float -1.0), %Vector %capped
  br label %store
slope:
  %gate.offset = mul i64 %index, %gate_stride
  %gate.at = getelementptr float, ptr %gates, i64 %gate.offset
  %gate = call %Vector @llvm.masked.load(ptr %gate.at, i32 4, %Mask %mask, %Vector zeroinitializer)
  %is_relu = icmp eq i64 %kind, 3
  br i1 %is_relu, label %relu_slope, label %tanh_slope
relu_slope:
  %is_open = fcmp ogt %Vector %gate, zeroinitializer
  %passed = select %Mask %is_open, %Vector %x, %Vector zeroinitializer
  br label %store
tanh_slope:
  %negated = fneg %Vector %gate
  %factor = call %Vector @llvm.fmuladd(%Vector %negated, %Vector %gate, %Vector splat (float 1.0))
  %scaled = fmul %Vector %x, %factor
  br label %store
store:
  %y = phi %Vector [%rectified, %relu], [%squashed, %tanh], [%passed, %relu_slope], [%scaled, %tanh_slope]
  store %Vector %y, ptr %x.at, align 4
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %rows
  br i1 %has_more, label %each, label %done
done:
  ret void
}
