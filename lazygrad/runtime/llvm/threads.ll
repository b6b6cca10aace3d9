; The CPU's thread pool. One call of @run_launches runs a whole plan, with no Python between its kernels.
;
; The caller deals a launch's blocks out in equal runs, one to each thread. So a thread meets the same part of a tensor
; in one kernel after another, while that is still in its cache, and counts down a counter that is its own. When its
; run is done it takes from the others', which covers uneven blocks and threads that are slow or asleep.
;
; A block is claimed by decrementing a counter. A launch cannot end while one of its blocks is claimed, so a thread
; reads @current and the end of the run only after its claim has succeeded, and a worker that is late does no harm.
;
; threads.py fills in the words that start with a dollar sign.

%Launch = type { ptr, ptr, i64 }  ; kernel, arguments, blocks
; Its unclaimed blocks (0 or less if there are none), the end of its run, the next thread in a ring, and its scratch.
%Thread = type { i64, i64, ptr, ptr }

; Each has a cache line of its own, as each thread does.
@current = internal global ptr null, align 128
@unfinished = internal global i64 0, align 128  ; blocks that have not been reported done
@sleepers = internal global i64 0, align 128
@mutex = internal global [128 x i8] zeroinitializer, align 128
@wakeup = internal global [128 x i8] zeroinitializer, align 128

; Only the caller uses these.
@python = internal global ptr null, align 128  ; its thread state, while it is without the GIL
@next_check = internal global i64 0            ; when to look for Ctrl-C again
@interrupted = internal global i1 false

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyOS_InterruptOccurred()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

; Run %count launches in order, with the ring of %threads threads. One thread may call at a time.
; %fresh says that the workers must be started, as on the first call in a process.
; It is called with the GIL. Ctrl-C stops it during the first %undoable launches, and otherwise is only taken note of.
; The result is 0 if there was none, 1 if the launches were finished all the same, and 2 if they were stopped.
define i64 @run_launches(ptr %launches, i64 %count, i64 %undoable, ptr %caller, i64 %threads, i64 %fresh) nounwind {
entry:
  store i1 false, ptr @interrupted
  call void @release_gil()
  %scratch.at = getelementptr %Thread, ptr %caller, i64 0, i32 3
  %scratch = load ptr, ptr %scratch.at
  %first = icmp ne i64 %fresh, 0
  br i1 %first, label %start, label %loop
start:
  call void @start_workers(ptr %caller)
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ 0, %start ], [ %next, %check ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %choose, label %exit
choose:
  %next = add i64 %i, 1
  %launch = getelementptr %Launch, ptr %launches, i64 %i
  %fields = load %Launch, ptr %launch
  %blocks = extractvalue %Launch %fields, 2
  %may_stop = icmp slt i64 %i, %undoable
  %single = icmp eq i64 %blocks, 1
  br i1 %single, label %alone, label %together
alone:
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  call void %kernel(ptr %arguments, i64 0, ptr %scratch)
  br label %check
together:
  call void @deal(ptr %launch, i64 %blocks, ptr %caller, i64 %threads)
  call void @wake_sleepers()
  call void @run_blocks(ptr %caller, i1 %may_stop)
  call void @wait_until_finished()
  br label %check
check:
  %stop = call i1 @should_stop(i1 %may_stop)
  br i1 %stop, label %exit, label %loop
exit:
  %if_interrupted = phi i64 [ 1, %loop ], [ 2, %check ]
  %interrupted = call i1 @take_gil_and_interrupt()
  %outcome = select i1 %interrupted, i64 %if_interrupted, i64 0
  ret i64 %outcome
}

define internal void @release_gil() nounwind {
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr @python
  %now = call i64 @nanoseconds()
  %later = add i64 %now, 100000000  ; rarely, since another Python thread can keep the GIL for 5 ms
  store i64 %later, ptr @next_check
  ret void
}

; Whether Ctrl-C has come. Python forgets the signal without running its handler, and tells only the main thread.
define internal i1 @take_gil_and_interrupt() nounwind {
  %state = load ptr, ptr @python
  call void @PyEval_RestoreThread(ptr %state)
  %signal = call i32 @PyOS_InterruptOccurred()
  %new = icmp ne i32 %signal, 0
  %old = load i1, ptr @interrupted
  %either = or i1 %old, %new
  store i1 %either, ptr @interrupted
  ret i1 %either
}

define internal i1 @should_stop(i1 %may_stop) nounwind {
entry:
  br i1 %may_stop, label %time, label %never
time:
  %now = call i64 @nanoseconds()
  %when = load i64, ptr @next_check
  %due = icmp sge i64 %now, %when
  br i1 %due, label %ask, label %answer
ask:
  call i1 @take_gil_and_interrupt()
  call void @release_gil()
  br label %answer
answer:
  %interrupted = load i1, ptr @interrupted
  ret i1 %interrupted
never:
  ret i1 false
}

define internal ptr @next_thread(ptr %thread) nounwind {
  %at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  %next = load ptr, ptr %at
  ret ptr %next
}

; A forked child has its parent's state but none of its threads, so everything is set afresh.
; If a thread cannot be created, the others take its blocks.
define internal void @start_workers(ptr %caller) nounwind {
entry:
  %handle = alloca i64
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  br label %loop
loop:
  %previous = phi ptr [ %caller, %entry ], [ %thread, %create ]
  %thread = call ptr @next_thread(ptr %previous)
  %around = icmp eq ptr %thread, %caller
  br i1 %around, label %exit, label %create
create:
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %thread)
  br label %loop
exit:
  ret void
}

; Threads that get no block are not written to, so a small launch disturbs few of them.
define internal void @deal(ptr %launch, i64 %blocks, ptr %caller, i64 %threads) nounwind {
entry:
  store ptr %launch, ptr @current
  store atomic i64 %blocks, ptr @unfinished monotonic, align 8
  %each = udiv i64 %blocks, %threads
  %spare = urem i64 %blocks, %threads
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %thread = phi ptr [ %caller, %entry ], [ %neighbour, %loop ]
  %start = phi i64 [ 0, %entry ], [ %end, %loop ]
  %longer = icmp ult i64 %i, %spare
  %extra = zext i1 %longer to i64
  %length = add i64 %each, %extra
  %end = add i64 %start, %length
  %neighbour = call ptr @next_thread(ptr %thread)
  %end.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  store i64 %end, ptr %end.at
  store atomic i64 %length, ptr %thread release, align 8
  %next = add i64 %i, 1
  %more = icmp ult i64 %end, %blocks
  br i1 %more, label %loop, label %exit
exit:
  ret void
}

; The caller stores the counters and then reads @sleepers, and @sleep does the reverse. Both are sequentially
; consistent, so at least one sees the other and no wake-up is lost.
define internal void @wake_sleepers() nounwind {
entry:
  fence seq_cst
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

; Go once around the ring, running all the blocks that can be claimed. Then report them at once.
; After Ctrl-C the caller claims blocks without running them, which ends the launch for the workers too.
define internal void @run_blocks(ptr %self, i1 %may_stop) nounwind {
entry:
  %scratch.at = getelementptr %Thread, ptr %self, i64 0, i32 3
  %scratch = load ptr, ptr %scratch.at
  br label %look
look:  ; reading first leaves the cache line of a thread with nothing left where it is
  %owner = phi ptr [ %self, %entry ], [ %owner, %count ], [ %neighbour, %move ]
  %done = phi i64 [ 0, %entry ], [ %one_more, %count ], [ %done, %move ]
  %seen = load atomic i64, ptr %owner monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %move
claim:
  %left = atomicrmw sub ptr %owner, i64 1 acquire
  %claimed = icmp sgt i64 %left, 0
  br i1 %claimed, label %check, label %move
check:
  %stop = call i1 @should_stop(i1 %may_stop)
  br i1 %stop, label %count, label %run
run:
  %end.at = getelementptr %Thread, ptr %owner, i64 0, i32 1
  %end = load i64, ptr %end.at
  %block = sub i64 %end, %left
  %launch = load ptr, ptr @current
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %arguments = extractvalue %Launch %fields, 1
  call void %kernel(ptr %arguments, i64 %block, ptr %scratch)
  br label %count
count:
  %one_more = add i64 %done, 1
  br label %look
move:
  %neighbour = call ptr @next_thread(ptr %owner)
  %around = icmp eq ptr %neighbour, %self
  br i1 %around, label %report, label %look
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

; A worker polls for 2 ms, which bridges the Python between two plans, and then sleeps.
define internal ptr @worker(ptr %self) nounwind {
entry:
  br label %begin
begin:
  %since = call i64 @nanoseconds()
  br label %poll
poll:
  %polls = phi i64 [ 0, %begin ], [ %next, %idle ]
  %left = load atomic i64, ptr %self monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %work, label %idle
work:
  call void @run_blocks(ptr %self, i1 false)
  br label %begin
idle:
  call void @back_off(i64 %polls)
  %next = add i64 %polls, 1
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %patient = icmp slt i64 %waited, 2000000
  br i1 %patient, label %poll, label %rest
rest:
  call void @sleep(ptr %self)
  br label %begin
}

; Spin for some microseconds, leaving the core's units to its other hardware thread. After that, offer the core
; to other threads: the one that we wait for may need it.
define internal void @back_off(i64 %polls) nounwind {
entry:
  %early = icmp ult i64 %polls, 200
  br i1 %early, label %spin, label %yield
spin:
  call void asm sideeffect "$pause", ""()
  ret void
yield:
  call i32 @sched_yield()
  ret void
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $clock, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %fraction = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %fraction
  ret i64 %sum
}

define internal void @sleep(ptr %self) nounwind {
entry:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %left = load atomic i64, ptr %self seq_cst, align 8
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
