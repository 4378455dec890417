; For `handler.ll`: a block has one environment in each lane. `cpu.py` appends the rest:
;   @lanes                       the environments in a block
;   @inputs, @outputs            for each buffer, its numbers per environment and their slots
;   @read_block, @write_block    transpose @lanes numbers of a block's environments
;   @read_number, @write_number  move one number of each
;   @program                     the computation, on the slots

define internal i64 @count_envs(ptr %frame) {
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %results = load ptr, ptr %results.at
  %result = load ptr, ptr %results
  %dims.at = getelementptr %Buffer, ptr %result, i32 0, i32 5
  %dims = load ptr, ptr %dims.at
  %envs = load i64, ptr %dims
  ret i64 %envs
}

define internal i64 @count_blocks(ptr %frame) {
  %envs = call i64 @count_envs(ptr %frame)
  %lanes = load i64, ptr @lanes
  %last_env = sub i64 %envs, 1
  %last_block = udiv i64 %last_env, %lanes
  %blocks = add i64 %last_block, 1
  ret i64 %blocks
}

define internal void @compute_block(ptr %frame, i64 %block, ptr %slots) {
  %args = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %envs = call i64 @count_envs(ptr %frame)
  %lanes = load i64, ptr @lanes
  %first = mul i64 %block, %lanes
  %left = sub i64 %envs, %first
  %last_lane = sub i64 %left, 1
  call void @transpose(ptr %args, ptr @inputs, ptr %slots, i64 %first, i64 %last_lane, ptr @read_block, ptr @read_number)
  call void @program(ptr %slots)
  call void @transpose(ptr %results, ptr @outputs, ptr %slots, i64 %first, i64 %last_lane, ptr @write_block, ptr @write_number)
  ret void
}

; Moves numbers between buffers of [env, number] and slots of [lane]. Lanes beyond the last
; environment repeat it. A buffer's last block overlaps the one before, and a short one has none.
define internal void @transpose(ptr %list, ptr %layout, ptr %slots, i64 %first, i64 %last_lane, ptr %move_block, ptr %move_number) {
start:
  %count.at = getelementptr %Buffers, ptr %list, i32 0, i32 2
  %count = load i64, ptr %count.at
  %buffers.at = getelementptr %Buffers, ptr %list, i32 0, i32 4
  %buffers = load ptr, ptr %buffers.at
  %lanes = load i64, ptr @lanes
  br label %test
test:
  %index = phi i64 [0, %start], [%next_index, %next_buffer]
  %entry = phi ptr [%layout, %start], [%next_entry, %next_buffer]
  %exists = icmp ult i64 %index, %count
  br i1 %exists, label %buffer, label %done
buffer:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %index
  %this = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %this, i32 0, i32 3
  %data = load ptr, ptr %data.at
  %size.32 = load i32, ptr %entry
  %size = zext i32 %size.32 to i64
  %places = getelementptr i32, ptr %entry, i32 1
  %skipped = mul i64 %first, %size
  %rows = getelementptr i32, ptr %data, i64 %skipped
  %is_short = icmp ult i64 %size, %lanes
  %width = select i1 %is_short, i64 1, i64 %lanes
  %move = select i1 %is_short, ptr %move_number, ptr %move_block
  %last_start = sub i64 %size, %width
  br label %part
part:
  %wanted = phi i64 [0, %buffer], [%next_part, %part]
  %column = call i64 @llvm.umin(i64 %wanted, i64 %last_start)
  %corner = getelementptr i32, ptr %rows, i64 %column
  %its_places = getelementptr i32, ptr %places, i64 %column
  call void %move(ptr %corner, i64 %size, i64 %last_lane, ptr %slots, ptr %its_places)
  %next_part = add i64 %wanted, %width
  %has_more = icmp ult i64 %next_part, %size
  br i1 %has_more, label %part, label %next_buffer
next_buffer:
  %next_index = add i64 %index, 1
  %next_entry = getelementptr i32, ptr %places, i64 %size
  br label %test
done:
  ret void
}
