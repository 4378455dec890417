; The XLA FFI handler of a kernel, and the threads that run it. `cpu.py` appends the rest:
;   @lanes, @scratch_bytes       the environments in a block, and the size of its slots
;   @blocks_per_thread           the fewest that are worth waking a thread
;   @inputs, @outputs            for each buffer, its numbers per environment and their slots
;   @read_block, @write_block    transpose @lanes numbers of a block's environments
;   @read_number, @write_number  move one number of each
;   @program                     the computation, on the slots

; The structs of xla/ffi/api/c_api.h, version 0.3, as far as they are used.
%Extension = type { i64, i32, ptr }               ; size, type, next
%MetadataExtension = type { %Extension, ptr }
%Version = type { i64, ptr, i32, i32 }            ; size, extension, major, minor
%Metadata = type { i64, %Version }
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }   ; size, extension, dtype, data, rank, dims
%Buffers = type { i64, ptr, i64, ptr, ptr }       ; size, extension, count, types, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers } ; size, extension, api, context, stage
%Api = type { i64, ptr, %Version, ptr, [11 x ptr], ptr, ptr } ; ..., Schedule, NumThreads
%ScheduleArgs = type { i64, ptr, ptr, ptr, ptr }  ; size, extension, context, task, data
%NumThreadsArgs = type { i64, ptr, ptr, ptr }     ; size, extension, context, result
%ErrorArgs = type { i64, ptr, ptr }               ; size, extension, error

; One call's work. It is on the heap, since a helper may start after the call has returned.
%Job = type { i64, i64, i64, i64, i64, ptr }      ; next, finished, owners, blocks, envs, frame

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @yield_thread()

; The C library is called through these, since llvmlite reserves no room for a global offset table.
@malloc.at = internal global ptr @malloc
@free.at = internal global ptr @free
@yield.at = internal global ptr @yield_thread

define ptr @handler(ptr %frame) {
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %asks = call i1 @asks_for_metadata(ptr %extension)
  br i1 %asks, label %describe, label %run
describe:
  call void @report_version(ptr %frame, ptr %extension)
  ret ptr null
run:
  call void @run(ptr %frame)
  ret ptr null
}

define internal i1 @asks_for_metadata(ptr %extension) {
  %none = icmp eq ptr %extension, null
  br i1 %none, label %no, label %look
look:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %is_metadata = icmp eq i32 %type, 1
  ret i1 %is_metadata
no:
  ret i1 false
}

; XLA refuses a handler of a version that it does not support. So that it also refuses one whose
; structs have other sizes, that reports the version -1.
define internal void @report_version(ptr %frame, ptr %extension) {
  %frame.size = load i64, ptr %frame
  %frame.fits = icmp uge i64 %frame.size, ptrtoint (ptr getelementptr (%Frame, ptr null, i32 1) to i64)
  %args.at = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %args.size = load i64, ptr %args.at
  %args.fit = icmp eq i64 %args.size, ptrtoint (ptr getelementptr (%Buffers, ptr null, i32 1) to i64)
  %fits = and i1 %frame.fits, %args.fit
  %major = select i1 %fits, i32 0, i32 -1
  %metadata.at = getelementptr %MetadataExtension, ptr %extension, i32 0, i32 1
  %metadata = load ptr, ptr %metadata.at
  %major.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 1, i32 2
  %minor.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 1, i32 3
  store i32 %major, ptr %major.at
  store i32 3, ptr %minor.at
  ret void
}

; The caller works too, and waits only for blocks that a helper has begun. So it cannot hang when
; all of XLA's threads are busy.
define internal void @run(ptr %frame) {
start:
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %results = load ptr, ptr %results.at
  %result = load ptr, ptr %results
  %dims.at = getelementptr %Buffer, ptr %result, i32 0, i32 5
  %dims = load ptr, ptr %dims.at
  %envs = load i64, ptr %dims
  %lanes = load i64, ptr @lanes
  %last_env = sub i64 %envs, 1
  %last_block = udiv i64 %last_env, %lanes
  %blocks = add i64 %last_block, 1

  %malloc.function = load ptr, ptr @malloc.at
  %job = call ptr %malloc.function(i64 ptrtoint (ptr getelementptr (%Job, ptr null, i32 1) to i64))
  %job.1 = insertvalue %Job { i64 0, i64 0, i64 1, i64 0, i64 0, ptr null }, i64 %blocks, 3
  %job.2 = insertvalue %Job %job.1, i64 %envs, 4
  %job.3 = insertvalue %Job %job.2, ptr %frame, 5
  store %Job %job.3, ptr %job
  call void @start_helpers(ptr %frame, ptr %job, i64 %blocks)
  call void @work(ptr %job)
  br label %check
check:
  %finished.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %is_done = icmp eq i64 %finished, %blocks
  br i1 %is_done, label %done, label %wait
wait:
  %yield.function = load ptr, ptr @yield.at
  %ignored = call i32 %yield.function()
  br label %check
done:
  call void @release(ptr %job)
  ret void
}

define internal void @start_helpers(ptr %frame, ptr %job, i64 %blocks) {
start:
  %threads.at = alloca i64
  %count.args = alloca %NumThreadsArgs
  %schedule.args = alloca %ScheduleArgs
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  %per_thread = load i64, ptr @blocks_per_thread
  %useful = udiv i64 %blocks, %per_thread
  %is_shared = icmp ugt i64 %useful, 1
  br i1 %is_shared, label %count, label %done
count:
  store i64 1, ptr %threads.at
  %count.1 = insertvalue %NumThreadsArgs { i64 32, ptr null, ptr null, ptr null }, ptr %context, 2
  %count.2 = insertvalue %NumThreadsArgs %count.1, ptr %threads.at, 3
  store %NumThreadsArgs %count.2, ptr %count.args
  %num_threads.at = getelementptr %Api, ptr %api, i32 0, i32 6
  %num_threads = load ptr, ptr %num_threads.at
  %no_pool = call ptr %num_threads(ptr %count.args)
  call void @ignore(ptr %api, ptr %no_pool)
  %threads = load i64, ptr %threads.at
  %workers = call i64 @llvm.umin(i64 %threads, i64 %useful)
  %schedule.1 = insertvalue %ScheduleArgs { i64 40, ptr null, ptr null, ptr @help, ptr null }, ptr %context, 2
  %schedule.2 = insertvalue %ScheduleArgs %schedule.1, ptr %job, 4
  store %ScheduleArgs %schedule.2, ptr %schedule.args
  %schedule.at = getelementptr %Api, ptr %api, i32 0, i32 5
  %schedule = load ptr, ptr %schedule.at
  %owners.at = getelementptr %Job, ptr %job, i32 0, i32 2
  br label %test
test:
  %started = phi i64 [1, %count], [%next, %helper]
  %wants_more = icmp ult i64 %started, %workers
  br i1 %wants_more, label %helper, label %done
helper:
  %owners = atomicrmw add ptr %owners.at, i64 1 monotonic
  %error = call ptr %schedule(ptr %schedule.args)
  call void @ignore(ptr %api, ptr %error)
  %next = add i64 %started, 1
  br label %test
done:
  ret void
}

; Without a thread pool, the caller does all the work.
define internal void @ignore(ptr %api, ptr %error) {
  %args = alloca %ErrorArgs
  %is_fine = icmp eq ptr %error, null
  br i1 %is_fine, label %done, label %destroy
destroy:
  %filled = insertvalue %ErrorArgs { i64 24, ptr null, ptr null }, ptr %error, 2
  store %ErrorArgs %filled, ptr %args
  %function.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 2
  %function = load ptr, ptr %function.at
  call void %function(ptr %args)
  br label %done
done:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

define internal void @release(ptr %job) {
  %owners.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %owners = atomicrmw sub ptr %owners.at, i64 1 acq_rel
  %was_last = icmp eq i64 %owners, 1
  br i1 %was_last, label %free, label %done
free:
  %free.function = load ptr, ptr @free.at
  call void %free.function(ptr %job)
  br label %done
done:
  ret void
}

; Takes blocks of environments until none is left.
define internal void @work(ptr %job) {
start:
  %bytes = load i64, ptr @scratch_bytes
  %padded = add i64 %bytes, 64
  %malloc.function = load ptr, ptr @malloc.at
  %memory = call ptr %malloc.function(i64 %padded)
  %past = getelementptr i8, ptr %memory, i64 64
  %slots = call ptr @llvm.ptrmask(ptr %past, i64 -64)
  %finished.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %blocks.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %envs.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %frame.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %blocks = load i64, ptr %blocks.at
  %envs = load i64, ptr %envs.at
  %frame = load ptr, ptr %frame.at
  %args = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %lanes = load i64, ptr @lanes
  br label %take
take:
  %block = atomicrmw add ptr %job, i64 1 monotonic
  %exists = icmp ult i64 %block, %blocks
  br i1 %exists, label %compute, label %done
compute:
  %first = mul i64 %block, %lanes
  %left = sub i64 %envs, %first
  %last_lane = sub i64 %left, 1
  call void @transpose(ptr %args, ptr @inputs, ptr %slots, i64 %first, i64 %last_lane, ptr @read_block, ptr @read_number)
  call void @program(ptr %slots)
  call void @transpose(ptr %results, ptr @outputs, ptr %slots, i64 %first, i64 %last_lane, ptr @write_block, ptr @write_number)
  %finished = atomicrmw add ptr %finished.at, i64 1 release
  br label %take
done:
  %free.function = load ptr, ptr @free.at
  call void %free.function(ptr %memory)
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
