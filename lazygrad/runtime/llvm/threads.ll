; The CPU's thread pool. One call of @run_launches runs a whole plan, with no Python between its kernels.
;
; The caller publishes a launch by storing its number of blocks in @remaining. Any thread then claims a block by
; decrementing that counter. A launch cannot end while one of its blocks is claimed, so a thread reads @current
; only after its claim has succeeded, and a worker that wakes late does no harm.

%Launch = type { ptr, ptr, i64 }  ; kernel, arguments, blocks

; Each has a cache line of its own.
@current = internal global ptr null, align 128
@remaining = internal global i64 0, align 128   ; blocks that nobody has claimed; 0 or less if there are none
@unfinished = internal global i64 0, align 128  ; blocks that have not been reported done
@sleepers = internal global i64 0, align 128
@mutex = internal global [128 x i8] zeroinitializer, align 128
@wakeup = internal global [128 x i8] zeroinitializer, align 128

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

; Run %count launches in order. %workers threads are started first: that is 0 except on the first call in a process.
; %scratch has %stride bytes for the caller, and as many again for each worker. One thread may call at a time.
define void @run_launches(ptr %launches, i64 %count, ptr %scratch, i64 %stride, i64 %workers) nounwind {
entry:
  %first = icmp ne i64 %workers, 0
  br i1 %first, label %start, label %loop
start:
  call void @start_workers(ptr %scratch, i64 %stride, i64 %workers)
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ 0, %start ], [ %next, %alone ], [ %next, %together ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %choose, label %exit
choose:
  %next = add i64 %i, 1
  %launch = getelementptr %Launch, ptr %launches, i64 %i
  %fields = load %Launch, ptr %launch
  %blocks = extractvalue %Launch %fields, 2
  %single = icmp eq i64 %blocks, 1
  br i1 %single, label %alone, label %together
alone:
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  call void %kernel(ptr %arguments, i64 0, ptr %scratch)
  br label %loop
together:
  call void @publish(ptr %launch, i64 %blocks)
  call void @run_blocks(ptr %scratch)
  call void @wait_until_finished()
  br label %loop
exit:
  ret void
}

; A forked child has its parent's state but none of its threads, so everything is set afresh.
; If a thread cannot be created, the others run its share.
define internal void @start_workers(ptr %scratch, i64 %stride, i64 %workers) nounwind {
entry:
  %thread = alloca i64
  store i64 0, ptr @remaining
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  br label %loop
loop:
  %i = phi i64 [ 1, %entry ], [ %next, %loop ]
  %offset = mul i64 %i, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr %own)
  %next = add i64 %i, 1
  %more = icmp slt i64 %i, %workers
  br i1 %more, label %loop, label %exit
exit:
  ret void
}

; This stores @remaining and then reads @sleepers, and @sleep does the reverse. Both are sequentially
; consistent, so at least one sees the other and no wake-up is lost.
define internal void @publish(ptr %launch, i64 %blocks) nounwind {
entry:
  store ptr %launch, ptr @current
  store atomic i64 %blocks, ptr @unfinished monotonic, align 8
  store atomic i64 %blocks, ptr @remaining seq_cst, align 8
  %asleep = load atomic i64, ptr @sleepers seq_cst, align 8
  %any = icmp ne i64 %asleep, 0
  br i1 %any, label %wake, label %exit
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %exit
exit:
  ret void
}

; Claim and run blocks until none is left, then report them all at once.
define internal void @run_blocks(ptr %scratch) nounwind {
entry:
  br label %claim
claim:
  %done = phi i64 [ 0, %entry ], [ %one_more, %run ]
  %left = atomicrmw sub ptr @remaining, i64 1 acquire
  %claimed = icmp sgt i64 %left, 0
  br i1 %claimed, label %run, label %report
run:
  %launch = load ptr, ptr @current
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  %blocks = extractvalue %Launch %fields, 2
  %block = sub i64 %blocks, %left
  call void %kernel(ptr %arguments, i64 %block, ptr %scratch)
  %one_more = add i64 %done, 1
  br label %claim
report:
  atomicrmw sub ptr @unfinished, i64 %done release
  ret void
}

define internal void @wait_until_finished() nounwind {
entry:
  br label %poll
poll:
  %polls = phi i64 [ 0, %entry ], [ %next, %again ]
  %open = load atomic i64, ptr @unfinished acquire, align 8
  %finished = icmp eq i64 %open, 0
  br i1 %finished, label %exit, label %again
again:
  call void @back_off(i64 %polls)
  %next = add i64 %polls, 1
  br label %poll
exit:
  ret void
}

; A worker polls for about a millisecond, which bridges the Python between two plans, and then sleeps.
define internal ptr @worker(ptr %scratch) nounwind {
entry:
  br label %poll
poll:
  %polls = phi i64 [ 0, %entry ], [ 0, %work ], [ 0, %rest ], [ %next, %idle ]
  %left = load atomic i64, ptr @remaining monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %work, label %idle
work:
  call void @run_blocks(ptr %scratch)
  br label %poll
idle:
  call void @back_off(i64 %polls)
  %next = add i64 %polls, 1
  %patient = icmp ult i64 %polls, 4000
  br i1 %patient, label %poll, label %rest
rest:
  call void @sleep()
  br label %poll
}

; Spin at first. After that, offer the core to other threads: the one that we wait for may need it.
define internal void @back_off(i64 %polls) nounwind {
entry:
  %early = icmp ult i64 %polls, 1000
  br i1 %early, label %exit, label %yield
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret void
}

define internal void @sleep() nounwind {
entry:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %left = load atomic i64, ptr @remaining seq_cst, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %exit, label %wait
wait:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %exit
exit:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret void
}
