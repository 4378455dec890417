; For `matmuls.ll`: moves the windows of images to the rows of a matrix, and back.

; A window is `height` lines of `length` numbers. The operation is 4 to copy floats, 5 to copy bytes
; as floats, or 6 to add back. A line goes in vectors of 8, and the rest one by one: x86 has no
; masked load of bytes, and its masked store can be slow.
define internal void @move_patches(i64 %operation, %Place %window, %Place %corners, %Place %patches, i64 %count, i64 %height, i64 %length) {
entry:
  %images = extractvalue %Place %window, 0
  %line_stride = extractvalue %Place %window, 1
  %corners.data = extractvalue %Place %corners, 0
  %patches.data = extractvalue %Place %patches, 0
  %patches.stride = extractvalue %Place %patches, 1
  %in_vectors = and i64 %length, -8
  %has_vectors = icmp ne i64 %in_vectors, 0
  %has_rest = icmp ne i64 %in_vectors, %length
  br label %patch
patch:
  %index = phi i64 [0, %entry], [%next_index, %next_patch]
  %corner = call i64 @field(ptr %corners.data, i64 %index)
  %patch.offset = mul i64 %index, %patches.stride
  %patch.at = getelementptr float, ptr %patches.data, i64 %patch.offset
  br label %line
line:
  %y = phi i64 [0, %patch], [%next_y, %next_line]
  %start = phi i64 [%corner, %patch], [%next_start, %next_line]
  %flat = phi ptr [%patch.at, %patch], [%next_flat, %next_line]
  %floats = getelementptr float, ptr %images, i64 %start
  %bytes = getelementptr i8, ptr %images, i64 %start
  br i1 %has_vectors, label %vectors, label %rest
vectors:
  switch i64 %operation, label %copy [i64 5, label %convert  i64 6, label %add]
copy:
  %i = phi i64 [0, %vectors], [%next_i, %copy]
  %copied.from = getelementptr float, ptr %floats, i64 %i
  %copied.to = getelementptr float, ptr %flat, i64 %i
  %copied = load <8 x float>, ptr %copied.from, align 4
  store <8 x float> %copied, ptr %copied.to, align 4
  %next_i = add i64 %i, 8
  %copies_more = icmp ult i64 %next_i, %in_vectors
  br i1 %copies_more, label %copy, label %after_vectors
convert:
  %j = phi i64 [0, %vectors], [%next_j, %convert]
  %converted.from = getelementptr i8, ptr %bytes, i64 %j
  %converted.to = getelementptr float, ptr %flat, i64 %j
  %pixels = load <8 x i8>, ptr %converted.from, align 1
  %converted = uitofp <8 x i8> %pixels to <8 x float>
  store <8 x float> %converted, ptr %converted.to, align 4
  %next_j = add i64 %j, 8
  %converts_more = icmp ult i64 %next_j, %in_vectors
  br i1 %converts_more, label %convert, label %after_vectors
add:
  %k = phi i64 [0, %vectors], [%next_k, %add]
  %terms.at = getelementptr float, ptr %flat, i64 %k
  %sums.at = getelementptr float, ptr %floats, i64 %k
  %terms = load <8 x float>, ptr %terms.at, align 4
  %sums = load <8 x float>, ptr %sums.at, align 4
  %next_sums = fadd <8 x float> %sums, %terms
  store <8 x float> %next_sums, ptr %sums.at, align 4
  %next_k = add i64 %k, 8
  %adds_more = icmp ult i64 %next_k, %in_vectors
  br i1 %adds_more, label %add, label %after_vectors
after_vectors:
  br i1 %has_rest, label %rest, label %next_line
rest:
  %x = phi i64 [0, %line], [%in_vectors, %after_vectors], [%next_x, %store_one]
  %float.at = getelementptr float, ptr %floats, i64 %x
  %flat.at = getelementptr float, ptr %flat, i64 %x
  switch i64 %operation, label %copy_one [i64 5, label %convert_one  i64 6, label %add_one]
copy_one:
  %float = load float, ptr %float.at
  br label %store_one
convert_one:
  %pixel.at = getelementptr i8, ptr %bytes, i64 %x
  %pixel = load i8, ptr %pixel.at
  %as_float = uitofp i8 %pixel to float
  br label %store_one
add_one:
  %term = load float, ptr %flat.at
  %sum = load float, ptr %float.at
  %next_sum = fadd float %sum, %term
  br label %store_one
store_one:
  %value = phi float [%float, %copy_one], [%as_float, %convert_one], [%next_sum, %add_one]
  %target = phi ptr [%flat.at, %copy_one], [%flat.at, %convert_one], [%float.at, %add_one]
  store float %value, ptr %target
  %next_x = add i64 %x, 1
  %has_numbers = icmp ult i64 %next_x, %length
  br i1 %has_numbers, label %rest, label %next_line
next_line:
  %next_y = add i64 %y, 1
  %next_start = add i64 %start, %line_stride
  %next_flat = getelementptr float, ptr %flat, i64 %length
  %has_lines = icmp ult i64 %next_y, %height
  br i1 %has_lines, label %line, label %next_patch
next_patch:
  %next_index = add i64 %index, 1
  %has_patches = icmp ult i64 %next_index, %count
  br i1 %has_patches, label %patch, label %done
done:
  ret void
}

; In vectors, and the rest one by one.
define internal void @clear(%Place %column, i64 %count) {
entry:
  %data = extractvalue %Place %column, 0
  br label %test
test:
  %index = phi i64 [0, %entry], [%past_vector, %vector], [%past_one, %one]
  %at = getelementptr float, ptr %data, i64 %index
  %past_vector = add i64 %index, $width
  %past_one = add i64 %index, 1
  %has_vector = icmp ule i64 %past_vector, %count
  br i1 %has_vector, label %vector, label %rest
vector:
  store %Vector zeroinitializer, ptr %at, align 4
  br label %test
rest:
  %has_one = icmp ult i64 %index, %count
  br i1 %has_one, label %one, label %done
one:
  store float 0.0, ptr %at
  br label %test
done:
  ret void
}
