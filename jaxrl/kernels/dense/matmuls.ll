; For `handler.ll`: a block is a list of matmuls, which `matmuls.py` writes into the first argument.
; That file fills in the names with a dollar sign, and repeats a line for each `row` or `four`.

%Vector = type <$width x float>
%Mask = type <$width x i1>
; Element (i, j) is at offset + i * row_stride + j * column_stride in the buffer.
%Matrix = type { i32, i32, i32, i32 }             ; buffer, offset, row_stride, column_stride
; result = finish(start + left @ right, gate). Only `left` and `right` may be transposed.
; The last field is the `_Operation`. Those of the other files give the fields other meanings.
%Matmul = type { %Matrix, %Matrix, %Matrix, %Matrix, %Matrix, [6 x i32] }
%Place = type { ptr, i64, i64 }                   ; data, row_stride, column_stride

; Buffers are [copy, ...], and count through the arguments and then the results.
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

define internal i64 @size_of_copy(ptr %buffer) {
entry:
  %rank.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 4
  %rank = load i64, ptr %rank.at
  br label %each
each:
  %axis = phi i64 [1, %entry], [%next, %each]
  %size = phi i64 [1, %entry], [%next_size, %each]
  %length = call i64 @length(ptr %buffer, i64 %axis)
  %next_size = mul i64 %size, %length
  %next = add i64 %axis, 1
  %has_more = icmp ult i64 %next, %rank
  br i1 %has_more, label %each, label %done
done:
  ret i64 %next_size
}

define internal i64 @field(ptr %fields, i64 %index) {
  %field.at = getelementptr i32, ptr %fields, i64 %index
  %field = load i32, ptr %field.at
  %wide = zext i32 %field to i64
  ret i64 %wide
}

; In place of the table, buffer 0 is the thread's scratch memory. Bytes have no offset.
define internal %Place @locate(ptr %frame, i64 %copy, ptr %scratch, ptr %matmul, i64 %which) {
  %matrix = getelementptr %Matrix, ptr %matmul, i64 %which
  %index = call i64 @field(ptr %matrix, i64 0)
  %offset = call i64 @field(ptr %matrix, i64 1)
  %row_stride = call i64 @field(ptr %matrix, i64 2)
  %column_stride = call i64 @field(ptr %matrix, i64 3)
  %buffer = call ptr @buffer(ptr %frame, i64 %index)
  %size = call i64 @size_of_copy(ptr %buffer)
  %data.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %dtype.at = getelementptr %Buffer, ptr %buffer, i32 0, i32 2
  %dtype = load i32, ptr %dtype.at
  %is_uint8 = icmp eq i32 %dtype, 6
  %item_bytes = select i1 %is_uint8, i64 1, i64 4
  %copy_bytes = mul i64 %size, %item_bytes
  %skipped = mul i64 %copy, %copy_bytes
  %of_copy = getelementptr i8, ptr %data, i64 %skipped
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

define internal %Place @moved(%Place %place, i64 %rows, i64 %columns) {
  %data = extractvalue %Place %place, 0
  %stride = extractvalue %Place %place, 1
  %skipped = mul i64 %rows, %stride
  %column_stride = extractvalue %Place %place, 2
  %across = mul i64 %columns, %column_stride
  %offset = add i64 %skipped, %across
  %corner = getelementptr float, ptr %data, i64 %offset
  %moved = insertvalue %Place %place, ptr %corner, 0
  ret %Place %moved
}

; Copies a vector's width of `right` into a panel, which stays in the cache for all rows of `left`.
; Rows of a result made of tiles are whole vectors, so only loads need a mask.
define internal void @multiply(ptr %frame, i64 %copy, ptr %matmul, ptr %panel) {
entry:
  %sizes = getelementptr %Matmul, ptr %matmul, i32 0, i32 5
  %rows = call i64 @field(ptr %sizes, i64 0)
  %columns = call i64 @field(ptr %sizes, i64 1)
  %depth = call i64 @field(ptr %sizes, i64 2)
  %start_columns = call i64 @field(ptr %sizes, i64 3)
  %finish = call i64 @field(ptr %sizes, i64 4)
  %operation = call i64 @field(ptr %sizes, i64 5)
  %left = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 0)
  %right = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 1)
  %start = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 2)
  %gate = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 3)
  %result = call %Place @locate(ptr %frame, i64 %copy, ptr %panel, ptr %matmul, i64 4)
  %is_narrow = icmp eq i64 %operation, 1
  %odd_rows = urem i64 %rows, $height
  %whole_rows = sub i64 %rows, %odd_rows
  %odd_left = call %Place @moved(%Place %left, i64 %whole_rows, i64 0)
  %step = select i1 %is_narrow, i64 1, i64 $width
  %is_relu = icmp eq i64 %finish, 1
  %is_gated = icmp eq i64 %finish, 3
  %floor = select i1 %is_relu, %Vector zeroinitializer, %Vector splat (float 0xFFF0000000000000)
  switch i64 %operation, label %test [
    i64 2, label %normalize  i64 3, label %normalize_vjp
    i64 4, label %patches  i64 5, label %patches  i64 6, label %patches  i64 7, label %clear
  ]
patches:
  call void @move_patches(i64 %operation, %Place %left, %Place %right, %Place %result, i64 %rows, i64 %depth, i64 %start_columns)
  br label %done
clear:
  call void @clear(%Place %result, i64 %rows)
  br label %done
normalize:
  call void @normalize(%Place %left, %Place %right, %Place %start, %Place %gate, %Place %result, i64 %rows, i64 %columns, %Vector %floor)
  br label %test
normalize_vjp:
  %continues = icmp ne i64 %start_columns, 0
  call void @normalize_vjp(%Place %left, %Place %right, %Place %start, %Place %gate, %Place %result, i64 %rows, i64 %columns, i1 %continues)
  br label %done
test:
  %column = phi i64 [0, %entry], [0, %normalize], [%next_column, %dots], [%next_column, %activate]
  %next_column = add i64 %column, %step
  %exists = icmp ult i64 %column, %columns
  br i1 %exists, label %strip, label %done
strip:
  %right.strip = call %Place @moved(%Place %right, i64 0, i64 %column)
  %start.strip = call %Place @moved(%Place %start, i64 0, i64 %column)
  %result.strip = call %Place @moved(%Place %result, i64 0, i64 %column)
  %gate.strip = call %Place @moved(%Place %gate, i64 0, i64 %column)
  %left_over = sub i64 %columns, %column
  %of_start = call i64 @llvm.usub.sat(i64 %start_columns, i64 %column)
  switch i64 %operation, label %activate [i64 0, label %tiles  i64 1, label %dots]
dots:
  call void @dots(%Place %left, %Place %right.strip, %Place %start.strip, %Place %result.strip, ptr %panel, i64 %rows, i64 %depth, i64 %of_start)
  br label %test
tiles:
  call void @pack(%Place %right.strip, ptr %panel, i64 %depth, i64 %left_over)
  call void @tiles(%Place %left, %Place %start.strip, %Place %gate.strip, %Place %result.strip, ptr %panel, i64 %whole_rows, i64 %depth, i64 %of_start, i64 %left_over, %Vector %floor, i1 %is_gated)
  %odd_start = call %Place @moved(%Place %start.strip, i64 %whole_rows, i64 0)
  %odd_result = call %Place @moved(%Place %result.strip, i64 %whole_rows, i64 0)
  %odd_gate = call %Place @moved(%Place %gate.strip, i64 %whole_rows, i64 0)
  call void @tiles(%Place %odd_left, %Place %odd_start, %Place %odd_gate, %Place %odd_result, ptr %panel, i64 %odd_rows, i64 %depth, i64 %of_start, i64 %left_over, %Vector %floor, i1 %is_gated)
  br label %activate
activate:
  call void @finish_tanh(i64 %finish, %Place %result.strip, %Place %gate.strip, i64 %rows, i64 %left_over)
  br label %test
done:
  ret void
}

define internal void @pack(%Place %right, ptr %panel, i64 %depth, i64 %columns) {
entry:
  %count = trunc i64 %columns to i32
  %mask = call %Mask @llvm.get.active.lane.mask(i32 0, i32 %count)
  %data = extractvalue %Place %right, 0
  %stride = extractvalue %Place %right, 1
  %column_stride = extractvalue %Place %right, 2
  %is_transposed = icmp ne i64 %column_stride, 1
  br i1 %is_transposed, label %transposed, label %each
transposed:
  call void @pack_transposed(ptr %data, i64 %column_stride, ptr %panel, i64 %depth, i64 %columns)
  br label %done
each:
  %k = phi i64 [0, %entry], [%next, %each]
  %offset = mul i64 %k, %stride
  %source = getelementptr float, ptr %data, i64 %offset
  %part = call %Vector @llvm.masked.load(ptr %source, i32 4, %Mask %mask, %Vector zeroinitializer)
  %target = getelementptr %Vector, ptr %panel, i64 %k
  store %Vector %part, ptr %target, align 16
  %next = add i64 %k, 1
  %has_more = icmp ult i64 %next, %depth
  br i1 %has_more, label %each, label %done
done:
  ret void
}

; Four columns by four steps of the depth at a time. Columns beyond the last repeat it.
define internal void @pack_transposed(ptr %data, i64 %stride, ptr %panel, i64 %depth, i64 %columns) {
entry:
  %count = trunc i64 %depth to i32
  %last = sub i64 %columns, 1
  br label %across
across:
  %first = phi i64 [0, %entry], [%next_first, %advance]
  %wanted.$four = add i64 %first, $four
  %column.$four = call i64 @llvm.umin(i64 %wanted.$four, i64 %last)
  %offset.$four = mul i64 %column.$four, %stride
  %source.$four = getelementptr float, ptr %data, i64 %offset.$four
  %corner = getelementptr float, ptr %panel, i64 %first
  br label %down
down:
  %k = phi i64 [0, %across], [%next_k, %down]
  %done_so_far = trunc i64 %k to i32
  %mask = call <4 x i1> @llvm.get.active.lane.mask(i32 %done_so_far, i32 %count)
  %part.at.$four = getelementptr float, ptr %source.$four, i64 %k
  %part.$four = call <4 x float> @llvm.masked.load(ptr %part.at.$four, i32 4, <4 x i1> %mask, <4 x float> zeroinitializer)
  %left.low = shufflevector <4 x float> %part.0, <4 x float> %part.1, <4 x i32> <i32 0, i32 4, i32 1, i32 5>
  %left.high = shufflevector <4 x float> %part.0, <4 x float> %part.1, <4 x i32> <i32 2, i32 6, i32 3, i32 7>
  %right.low = shufflevector <4 x float> %part.2, <4 x float> %part.3, <4 x i32> <i32 0, i32 4, i32 1, i32 5>
  %right.high = shufflevector <4 x float> %part.2, <4 x float> %part.3, <4 x i32> <i32 2, i32 6, i32 3, i32 7>
  %line.0 = shufflevector <4 x float> %left.low, <4 x float> %right.low, <4 x i32> <i32 0, i32 1, i32 4, i32 5>
  %line.1 = shufflevector <4 x float> %left.low, <4 x float> %right.low, <4 x i32> <i32 2, i32 3, i32 6, i32 7>
  %line.2 = shufflevector <4 x float> %left.high, <4 x float> %right.high, <4 x i32> <i32 0, i32 1, i32 4, i32 5>
  %line.3 = shufflevector <4 x float> %left.high, <4 x float> %right.high, <4 x i32> <i32 2, i32 3, i32 6, i32 7>
  %lines = getelementptr %Vector, ptr %corner, i64 %k
  %line.at.$four = getelementptr %Vector, ptr %lines, i64 $four
  store <4 x float> %line.$four, ptr %line.at.$four, align 16
  %next_k = add i64 %k, 4
  %goes_down = icmp ult i64 %next_k, %depth
  br i1 %goes_down, label %down, label %advance
advance:
  %next_first = add i64 %first, 4
  %goes_across = icmp ult i64 %next_first, $width
  br i1 %goes_across, label %across, label %done
done:
  ret void
}

; Any number of whole tiles, or one whose rows beyond the last repeat it.
; A ReLU or its slope is applied here, while the sums are in registers. NaN stays NaN.
define internal void @tiles(%Place %left, %Place %start, %Place %gate, %Place %result, ptr %panel, i64 %rows, i64 %depth, i64 %start_columns, i64 %columns, %Vector %floor, i1 %is_gated) {
entry:
  %is_empty = icmp eq i64 %rows, 0
  br i1 %is_empty, label %done, label %prepare
prepare:
  %start_count = trunc i64 %start_columns to i32
  %mask = call %Mask @llvm.get.active.lane.mask(i32 0, i32 %start_count)
  %count = trunc i64 %columns to i32
  %gate_mask = call %Mask @llvm.get.active.lane.mask(i32 0, i32 %count)
  %gate.data = extractvalue %Place %gate, 0
  %gate.stride = extractvalue %Place %gate, 1
  %left.data = extractvalue %Place %left, 0
  %left.stride = extractvalue %Place %left, 1
  %left.step = extractvalue %Place %left, 2
  %start.data = extractvalue %Place %start, 0
  %start.stride = extractvalue %Place %start, 1
  %result.data = extractvalue %Place %result, 0
  %result.stride = extractvalue %Place %result, 1
  %last_row = sub i64 %rows, 1
  %row.$row = call i64 @llvm.umin(i64 $row, i64 %last_row)
  %left.offset.$row = mul i64 %row.$row, %left.stride
  %start.offset.$row = mul i64 %row.$row, %start.stride
  %result.offset.$row = mul i64 %row.$row, %result.stride
  %first_start = call %Vector @llvm.masked.load(ptr %start.data, i32 4, %Mask %mask, %Vector zeroinitializer)
  %is_bias = icmp eq i64 %start.stride, 0
  br label %tile
tile:
  %first = phi i64 [0, %prepare], [%next_first, %store]
  %left.skipped = mul i64 %first, %left.stride
  %left.corner = getelementptr float, ptr %left.data, i64 %left.skipped
  br i1 %is_bias, label %add, label %load
load:
  %start.skipped = mul i64 %first, %start.stride
  %start.corner = getelementptr float, ptr %start.data, i64 %start.skipped
  %start.at.$row = getelementptr float, ptr %start.corner, i64 %start.offset.$row
  %start.$row = call %Vector @llvm.masked.load(ptr %start.at.$row, i32 4, %Mask %mask, %Vector zeroinitializer)
  br label %add
add:
  %k = phi i64 [0, %tile], [0, %load], [%next_k, %add]
  %along = phi ptr [%left.corner, %tile], [%left.corner, %load], [%next_along, %add]
  %sum.$row = phi %Vector [%first_start, %tile], [%start.$row, %load], [%next_sum.$row, %add]
  %factors.at = getelementptr %Vector, ptr %panel, i64 %k
  %factors = load %Vector, ptr %factors.at, align 16
  %scalar.at.$row = getelementptr float, ptr %along, i64 %left.offset.$row
  %scalar.$row = load float, ptr %scalar.at.$row
  %lane.$row = insertelement %Vector poison, float %scalar.$row, i32 0
  %splat.$row = shufflevector %Vector %lane.$row, %Vector poison, <$width x i32> zeroinitializer
  %next_sum.$row = call %Vector @llvm.fmuladd(%Vector %splat.$row, %Vector %factors, %Vector %sum.$row)
  %next_along = getelementptr float, ptr %along, i64 %left.step
  %next_k = add i64 %k, 1
  %adds_more = icmp ne i64 %next_k, %depth
  br i1 %adds_more, label %add, label %finish
finish:
  br i1 %is_gated, label %relu_slope, label %relu
relu:
  %is_below.$row = fcmp olt %Vector %next_sum.$row, %floor
  %rectified.$row = select %Mask %is_below.$row, %Vector %floor, %Vector %next_sum.$row
  br label %store
relu_slope:
  %gate.row.$row = add i64 %first, %row.$row
  %gate.offset.$row = mul i64 %gate.row.$row, %gate.stride
  %gate.at.$row = getelementptr float, ptr %gate.data, i64 %gate.offset.$row
  %gate.$row = call %Vector @llvm.masked.load(ptr %gate.at.$row, i32 4, %Mask %gate_mask, %Vector zeroinitializer)
  %is_open.$row = fcmp ogt %Vector %gate.$row, zeroinitializer
  %passed.$row = select %Mask %is_open.$row, %Vector %next_sum.$row, %Vector zeroinitializer
  br label %store
store:
  %y.$row = phi %Vector [%rectified.$row, %relu], [%passed.$row, %relu_slope]
  %result.skipped = mul i64 %first, %result.stride
  %result.corner = getelementptr float, ptr %result.data, i64 %result.skipped
  %result.at.$row = getelementptr float, ptr %result.corner, i64 %result.offset.$row
  store %Vector %y.$row, ptr %result.at.$row, align 4
  %next_first = add i64 %first, $height
  %has_more = icmp ult i64 %next_first, %rows
  br i1 %has_more, label %tile, label %done
done:
  ret void
}

; One column of the result, with the vectors along the depth, which must be whole vectors.
define internal void @dots(%Place %left, %Place %right, %Place %start, %Place %result, ptr %panel, i64 %rows, i64 %depth, i64 %start_columns) {
entry:
  %left.data = extractvalue %Place %left, 0
  %left.stride = extractvalue %Place %left, 1
  %right.data = extractvalue %Place %right, 0
  %right.stride = extractvalue %Place %right, 1
  %start.data = extractvalue %Place %start, 0
  %start.stride = extractvalue %Place %start, 1
  %result.data = extractvalue %Place %result, 0
  %result.stride = extractvalue %Place %result, 1
  %has_start = icmp ne i64 %start_columns, 0
  br label %pack
pack:
  %packed = phi i64 [0, %entry], [%next_packed, %pack]
  %source.offset = mul i64 %packed, %right.stride
  %source = getelementptr float, ptr %right.data, i64 %source.offset
  %factor = load float, ptr %source
  %target = getelementptr float, ptr %panel, i64 %packed
  store float %factor, ptr %target
  %next_packed = add i64 %packed, 1
  %packs_more = icmp ult i64 %next_packed, %depth
  br i1 %packs_more, label %pack, label %each
each:
  %index = phi i64 [0, %pack], [%next, %store]
  %left.offset = mul i64 %index, %left.stride
  %terms = getelementptr float, ptr %left.data, i64 %left.offset
  br label %add
add:
  %k = phi i64 [0, %each], [%next_k, %add]
  %sum = phi %Vector [zeroinitializer, %each], [%next_sum, %add]
  %x.at = getelementptr float, ptr %terms, i64 %k
  %x = load %Vector, ptr %x.at, align 4
  %y.at = getelementptr float, ptr %panel, i64 %k
  %y = load %Vector, ptr %y.at, align 16
  %next_sum = call %Vector @llvm.fmuladd(%Vector %x, %Vector %y, %Vector %sum)
  %next_k = add i64 %k, $width
  %adds_more = icmp ult i64 %next_k, %depth
  br i1 %adds_more, label %add, label %store
store:
  %start.offset = mul i64 %index, %start.stride
  %start.at = getelementptr float, ptr %start.data, i64 %start.offset
  %stored = load float, ptr %start.at
  %initial = select i1 %has_start, float %stored, float 0.0
  %total = call reassoc float @llvm.vector.reduce.fadd(float %initial, %Vector %next_sum)
  %result.offset = mul i64 %index, %result.stride
  %result.at = getelementptr float, ptr %result.data, i64 %result.offset
  store float %total, ptr %result.at
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %rows
  br i1 %has_more, label %each, label %done
done:
  ret void
}

; Applies a tanh, or multiplies by its slope where it has given `gate`. NaN stays NaN.
define internal void @finish_tanh(i64 %kind, %Place %result, %Place %gate.place, i64 %rows, i64 %columns) {
entry:
  %count = trunc i64 %columns to i32
  %mask = call %Mask @llvm.get.active.lane.mask(i32 0, i32 %count)
  %strip = extractvalue %Place %result, 0
  %stride = extractvalue %Place %result, 1
  %gates = extractvalue %Place %gate.place, 0
  %gate_stride = extractvalue %Place %gate.place, 1
  %is_slope = icmp eq i64 %kind, 4
  switch i64 %kind, label %done [i64 2, label %each  i64 4, label %each]
each:
  %index = phi i64 [0, %entry], [0, %entry], [%next, %store]
  %offset = mul i64 %index, %stride
  %x.at = getelementptr float, ptr %strip, i64 %offset
  %x = load %Vector, ptr %x.at, align 4
  br i1 %is_slope, label %slope, label %tanh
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
  %negated = fneg %Vector %gate
  %factor = call %Vector @llvm.fmuladd(%Vector %negated, %Vector %gate, %Vector splat (float 1.0))
  %scaled = fmul %Vector %x, %factor
  br label %store
store:
  %y = phi %Vector [%squashed, %tanh], [%scaled, %slope]
  store %Vector %y, ptr %x.at, align 4
  %next = add i64 %index, 1
  %has_more = icmp ult i64 %next, %rows
  br i1 %has_more, label %each, label %done
done:
  ret void
}
