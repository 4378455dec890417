; An XLA FFI handler, which hands blocks of work to XLA's threads. A kernel appends:
;   @count_blocks        how many blocks a call has, which do not depend on each other
;   @compute_block       does one of them
;   @scratch_bytes       the memory that a thread needs for that
;   @blocks_per_thread   the fewest that are worth waking a thread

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
%CreateArgs = type { i64, ptr, ptr, i32 }         ; size, extension, message, code
%ErrorArgs = type { i64, ptr, ptr }               ; size, extension, error

; One call's work. It is on the heap, since a helper may start after the call has returned.
; Fields: taken, finished, owners, blocks, frame, helped, and the @assist of its kernel.
%Job = type { i64, i64, i64, i64, ptr, i64, ptr }

; `native.py` fills these in, so a kernel has no symbol for LLVM's loader to look for.
@malloc.at = global ptr null
@free.at = global ptr null
@yield.at = global ptr null
@mailbox.at = global ptr null
; All kernels share the first one's mailbox, which has a line of the cache to itself. It holds null,
; its own address while a helper waits, or that helper's job. Any other value lets no helper wait.
@mailbox = global [16 x ptr] zeroinitializer, align 128

@no_memory = private constant [29 x i8] c"no memory for a jaxrl kernel\00"

define ptr @handler(ptr %frame) {
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %asks = call i1 @asks_for_metadata(ptr %extension)
  br i1 %asks, label %describe, label %run
describe:
  call void @report_version(ptr %frame, ptr %extension)
  ret ptr null
run:
  %error = call ptr @run(ptr %frame)
  ret ptr %error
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
define internal ptr @run(ptr %frame) {
start:
  %blocks = call i64 @count_blocks(ptr %frame)
  %malloc.function = load ptr, ptr @malloc.at
  %job = call ptr %malloc.function(i64 ptrtoint (ptr getelementptr (%Job, ptr null, i32 1) to i64))
  %memory = call ptr @allocate_scratch()
  %free.function = load ptr, ptr @free.at
  %lacks_job = icmp eq ptr %job, null
  %lacks_scratch = icmp eq ptr %memory, null
  %lacks_memory = or i1 %lacks_job, %lacks_scratch
  br i1 %lacks_memory, label %fail, label %begin
fail:
  call void %free.function(ptr %job)
  call void %free.function(ptr %memory)
  %error = call ptr @exhausted(ptr %frame)
  ret ptr %error
begin:
  %job.1 = insertvalue %Job { i64 0, i64 0, i64 1, i64 0, ptr null, i64 0, ptr @assist }, i64 %blocks, 3
  %job.2 = insertvalue %Job %job.1, ptr %frame, 4
  store %Job %job.2, ptr %job
  call void @start_helpers(ptr %frame, ptr %job, i64 %blocks)
  call void @work(ptr %job, i1 false, ptr %memory)
  call void %free.function(ptr %memory)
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
  ret ptr null
}

; The error RESOURCE_EXHAUSTED, which JAX raises.
define internal ptr @exhausted(ptr %frame) {
  %args = alloca %CreateArgs
  store %CreateArgs { i64 32, ptr null, ptr @no_memory, i32 8 }, ptr %args
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %create.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 0
  %create = load ptr, ptr %create.at
  %error = call ptr %create(ptr %args)
  ret ptr %error
}

; A thread's memory, with room to align it, or null.
define internal ptr @allocate_scratch() {
  %bytes = load i64, ptr @scratch_bytes
  %padded = add i64 %bytes, 64
  %malloc.function = load ptr, ptr @malloc.at
  %memory = call ptr %malloc.function(i64 %padded)
  ret ptr %memory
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
  %mailbox = load ptr, ptr @mailbox.at
  br label %test
test:
  %started = phi i64 [1, %count], [%next, %helper], [%next, %wake]
  %wants_more = icmp ult i64 %started, %workers
  br i1 %wants_more, label %helper, label %done
helper:
  %owners = atomicrmw add ptr %owners.at, i64 1 monotonic
  %next = add i64 %started, 1
  %offer = cmpxchg ptr %mailbox, ptr %mailbox, ptr %job release monotonic
  %is_taken = extractvalue { ptr, i1 } %offer, 1
  br i1 %is_taken, label %test, label %wake
wake:
  %error = call ptr %schedule(ptr %schedule.args)
  call void @ignore(ptr %api, ptr %error)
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

; One helper waits some tens of microseconds for the next call. That spares waking it, and keeps XLA
; from moving the small kernels in between, and their data, to its core. It delays what XLA itself
; would share out, so its patience starts short, and grows as calls keep coming.
define internal void @help(ptr %first) {
start:
  %mailbox = load ptr, ptr @mailbox.at
  %yield.function = load ptr, ptr @yield.at
  br label %work
work:
  %job = phi ptr [%first, %start], [%mail, %collect]
  %patience = phi i64 [32, %start], [%next_patience, %collect]
  %assist.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %assist.function = load ptr, ptr %assist.at
  call void %assist.function(ptr %job)
  call void @release(ptr %job)
  %claim = cmpxchg ptr %mailbox, ptr null, ptr %mailbox monotonic monotonic
  %stays = extractvalue { ptr, i1 } %claim, 1
  br i1 %stays, label %wait, label %done
wait:
  %turn = phi i64 [0, %work], [%next_turn, %wait]
  %ignored = call i32 %yield.function()
  %seen = load atomic ptr, ptr %mailbox monotonic, align 8
  %is_empty = icmp eq ptr %seen, %mailbox
  %next_turn = add i64 %turn, 1
  %is_patient = icmp ult i64 %next_turn, %patience
  %waits = and i1 %is_empty, %is_patient
  br i1 %waits, label %wait, label %collect
collect:
  %mail = atomicrmw xchg ptr %mailbox, ptr null acquire
  %raised = add i64 %patience, 32
  %next_patience = call i64 @llvm.umin(i64 %raised, i64 128)
  %is_job = icmp ne ptr %mail, %mailbox
  br i1 %is_job, label %work, label %done
done:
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

; A helper that gets no memory leaves the blocks to the others.
define internal void @assist(ptr %job) {
start:
  %memory = call ptr @allocate_scratch()
  %lacks_memory = icmp eq ptr %memory, null
  br i1 %lacks_memory, label %done, label %work
work:
  call void @work(ptr %job, i1 true, ptr %memory)
  %free.function = load ptr, ptr @free.at
  call void %free.function(ptr %memory)
  br label %done
done:
  ret void
}

; Takes blocks until none is left: the caller from the front, and helpers from the back. So from call
; to call, a core tends to get the rows that are in its cache.
define internal void @work(ptr %job, i1 %is_helper, ptr %memory) {
start:
  %past = getelementptr i8, ptr %memory, i64 64
  %scratch = call ptr @llvm.ptrmask(ptr %past, i64 -64)
  %finished.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %blocks.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %frame.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %blocks = load i64, ptr %blocks.at
  %frame = load ptr, ptr %frame.at
  br label %take
take:
  %own = phi i64 [0, %start], [%next_own, %compute]
  %taken = atomicrmw add ptr %job, i64 1 monotonic
  %exists = icmp ult i64 %taken, %blocks
  br i1 %exists, label %choose, label %done
choose:
  br i1 %is_helper, label %back, label %compute
back:
  %helped.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %helped = atomicrmw add ptr %helped.at, i64 1 monotonic
  %last = sub i64 %blocks, 1
  %from_back = sub i64 %last, %helped
  br label %compute
compute:
  %block = phi i64 [%own, %choose], [%from_back, %back]
  %next_own = add i64 %own, 1
  call void @compute_block(ptr %frame, i64 %block, ptr %scratch)
  %finished = atomicrmw add ptr %finished.at, i64 1 release
  br label %take
done:
  ret void
}
