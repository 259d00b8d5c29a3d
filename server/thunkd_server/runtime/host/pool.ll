; The thread pool, and the loop that steps through an executable's tables (executable/host_abi.py).
;
; Each thread has a work queue (%Lane). A launch splits its blocks evenly among the lanes, so a thread gets the same
; data from one kernel to the next. A thread claims blocks from its own lane first, then steals from the others, so a
; sleeping or descheduled thread delays no other. The calling thread has lane 0.
;
; A launch ends only when every claimed block is reported, so whoever holds a claim may read the launch's fields.
;
; thread_pool.py prepends the type definitions to this text, and substitutes the names that start with a dollar sign.

declare i64 @syscall(i64, ...)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)

define internal i1 @stopped(ptr %pool) alwaysinline {
  %at = getelementptr %Pool, ptr %pool, i32 0, $Pool_stop
  %flag = load atomic i32, ptr %at monotonic, align 4
  %set = icmp ne i32 %flag, 0
  ret i1 %set
}

define internal ptr @lane(ptr %pool, i32 %index) alwaysinline {
  %at = getelementptr %Pool, ptr %pool, i32 0, $Pool_lanes
  %lanes = load ptr, ptr %at
  %lane = getelementptr %Lane, ptr %lanes, i32 %index
  ret ptr %lane
}

define internal i32 @threads(ptr %pool) alwaysinline {
  %at = getelementptr %Pool, ptr %pool, i32 0, $Pool_threads
  %threads = load i32, ptr %at
  ret i32 %threads
}

define internal ptr @local_memory(ptr %lane) alwaysinline {
  %at = getelementptr %Lane, ptr %lane, i32 0, $Lane_local
  %local = load ptr, ptr %at
  ret ptr %local
}

; Runs the step's blocks from %first up to %end, unless the run is cancelled.
define internal void @run_blocks(ptr %pool, ptr %step, i32 %first, i32 %end, ptr %own) alwaysinline {
entry:
  %fields = load %Step, ptr %step
  %function = extractvalue %Step %fields, 0
  %arguments = extractvalue %Step %fields, 1
  %local = call ptr @local_memory(ptr %own)
  br label %test
test:
  %block = phi i32 [ %first, %entry ], [ %next, %run ]
  %finished = icmp eq i32 %block, %end
  %stopped = call i1 @stopped(ptr %pool)
  %leave = or i1 %finished, %stopped
  br i1 %leave, label %done, label %run
run:
  call void %function(ptr %arguments, i32 %block, ptr %local)
  %next = add i32 %block, 1
  br label %test
done:
  ret void
}

; Claims a quarter of what is left in %lane at a time, until it is empty. Returns the number of blocks claimed.
define internal i32 @drain(ptr %pool, ptr %lane, ptr %own) {
entry:
  %left.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_left
  %end.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_end
  %step.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_step
  br label %look
look:
  %total = phi i32 [ 0, %entry ], [ %total, %claim ], [ %new.total, %run ]
  %left = load atomic i32, ptr %left.at monotonic, align 4
  %empty = icmp eq i32 %left, 0
  br i1 %empty, label %done, label %claim
claim:
  %quarter = lshr i32 %left, 2
  %count = add i32 %quarter, 1
  %rest = sub i32 %left, %count
  %exchange = cmpxchg ptr %left.at, i32 %left, i32 %rest acquire monotonic
  %claimed = extractvalue { i32, i1 } %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %lane.end = load i32, ptr %end.at
  %step = load ptr, ptr %step.at
  %first = sub i32 %lane.end, %left
  %end = sub i32 %lane.end, %rest
  call void @run_blocks(ptr %pool, ptr %step, i32 %first, i32 %end, ptr %own)
  %new.total = add i32 %total, %count
  br label %look
done:
  ret i32 %total
}

; Drains every lane, starting with this thread's, and reports the blocks done.
define internal void @take_part(ptr %pool, i32 %me) {
entry:
  %threads = call i32 @threads(ptr %pool)
  %own = call ptr @lane(ptr %pool, i32 %me)
  br label %visit
visit:
  %index = phi i32 [ %me, %entry ], [ %next, %visit ]
  %total = phi i32 [ 0, %entry ], [ %new.total, %visit ]
  %lane = call ptr @lane(ptr %pool, i32 %index)
  %count = call i32 @drain(ptr %pool, ptr %lane, ptr %own)
  %new.total = add i32 %total, %count
  %after = add i32 %index, 1
  %wraps = icmp eq i32 %after, %threads
  %next = select i1 %wraps, i32 0, i32 %after
  %all = icmp eq i32 %next, %me
  br i1 %all, label %report, label %visit
report:
  %pending.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_pending
  %before = atomicrmw sub ptr %pending.at, i32 %new.total release
  ret void
}

define void @thunkd_wake(ptr %pool) {
entry:
  fence seq_cst
  %at = getelementptr %Pool, ptr %pool, i32 0, $Pool_sleeping
  %sleeping = load atomic i32, ptr %at monotonic, align 4
  %nobody = icmp eq i32 %sleeping, 0
  br i1 %nobody, label %done, label %wake
wake:
  store atomic i32 0, ptr %at seq_cst, align 4
  %woken = call i64 (i64, ...) @syscall(i64 $SYS_futex, ptr %at, i64 $FUTEX_WAKE, i64 2147483647)
  br label %done
done:
  ret void
}

; Distributes the step's blocks, runs its own share, and waits for the other threads.
define internal void @run_in_parallel(ptr %pool, ptr %step, i32 %blocks) {
entry:
  %threads = call i32 @threads(ptr %pool)
  %pending.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_pending
  %before = atomicrmw add ptr %pending.at, i32 %blocks monotonic
  br label %deal
deal:
  %index = phi i32 [ 0, %entry ], [ %next, %deal ]
  %first = phi i32 [ 0, %entry ], [ %end, %deal ]
  %blocks.left = sub i32 %blocks, %first
  %lanes.left = sub i32 %threads, %index
  %but.one = sub i32 %blocks.left, 1
  %share.but.one = udiv i32 %but.one, %lanes.left
  %share = add i32 %share.but.one, 1
  %end = add i32 %first, %share
  %lane = call ptr @lane(ptr %pool, i32 %index)
  %step.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_step
  store ptr %step, ptr %step.at
  %end.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_end
  store i32 %end, ptr %end.at
  %left.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_left
  store atomic i32 %share, ptr %left.at release, align 4
  %next = add i32 %index, 1
  %dealt = icmp eq i32 %end, %blocks
  br i1 %dealt, label %work, label %deal
work:
  call void @thunkd_wake(ptr %pool)
  call void @take_part(ptr %pool, i32 0)
  br label %wait
wait:
  %spins = phi i32 [ 0, %work ], [ %more.spins, %spin ], [ 0, %yield ]
  %pending = load atomic i32, ptr %pending.at acquire, align 4
  %finished = icmp eq i32 %pending, 0
  br i1 %finished, label %done, label %spin
spin:
  call void asm sideeffect "$PAUSE", ""()
  %more.spins = add i32 %spins, 1
  %spin_exhausted = icmp eq i32 %more.spins, $SPINS_BEFORE_YIELD
  br i1 %spin_exhausted, label %yield, label %wait
yield:
  %yielded = call i32 @sched_yield()
  br label %wait
done:
  ret void
}

; A pool thread. It spins for a while, longer during a run than between runs, and then sleeps until it is woken.
define ptr @thunkd_serve(ptr %lane) {
entry:
  %reset = call i32 @fesetenv(ptr $FE_DFL_ENV)
  %pool.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_pool
  %pool = load ptr, ptr %pool.at
  %index.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_index
  %me = load i32, ptr %index.at
  %left.at = getelementptr %Lane, ptr %lane, i32 0, $Lane_left
  %running.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_running
  %sleeping.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_sleeping
  %closing.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_closing
  br label %look
look:
  %spins = phi i32 [ 0, %entry ], [ 0, %work ], [ %more.spins, %spin ], [ 0, %sleep ], [ 0, %last.look ]
  %left = load atomic i32, ptr %left.at monotonic, align 4
  %idle = icmp eq i32 %left, 0
  br i1 %idle, label %spin, label %work
work:
  call void @take_part(ptr %pool, i32 %me)
  br label %look
spin:
  call void asm sideeffect "$PAUSE", ""()
  %more.spins = add i32 %spins, 1
  %running = load atomic i32, ptr %running.at monotonic, align 4
  %in.run = icmp ne i32 %running, 0
  %spin_limit = select i1 %in.run, i32 $SPINS_IN_RUN, i32 $SPINS_BETWEEN_RUNS
  %spin_exhausted = icmp uge i32 %more.spins, %spin_limit
  br i1 %spin_exhausted, label %announce, label %look
announce:
  store atomic i32 1, ptr %sleeping.at seq_cst, align 4
  %closing = load atomic i32, ptr %closing.at seq_cst, align 4
  %stay = icmp eq i32 %closing, 0
  br i1 %stay, label %last.look, label %leave
last.look:
  %late = load atomic i32, ptr %left.at seq_cst, align 4
  %still.idle = icmp eq i32 %late, 0
  br i1 %still.idle, label %sleep, label %look
sleep:
  %slept = call i64 (i64, ...) @syscall(i64 $SYS_futex, ptr %sleeping.at, i64 $FUTEX_WAIT, i64 1, ptr null)
  br label %look
leave:
  ; This thread setting %sleeping.at may have let another thread go to sleep after the last wake-up.
  call void @thunkd_wake(ptr %pool)
  ret ptr null
}

define internal void @run_step(ptr %pool, ptr %step) alwaysinline {
entry:
  %blocks.at = getelementptr %Step, ptr %step, i32 0, i32 2
  %blocks = load i32, ptr %blocks.at
  %several = icmp ugt i32 %blocks, 1
  br i1 %several, label %parallel, label %direct
parallel:
  call void @run_in_parallel(ptr %pool, ptr %step, i32 %blocks)
  ret void
direct:
  %own = call ptr @lane(ptr %pool, i32 0)
  call void @run_blocks(ptr %pool, ptr %step, i32 0, i32 %blocks, ptr %own)
  ret void
}

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  %status = call i32 @clock_gettime(i32 $CLOCK_MONOTONIC, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %fraction = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; Adds to the step's row of %times, which holds its call count and its total nanoseconds.
define internal void @time_step(ptr %pool, ptr %step, ptr %times) {
  %start = call i64 @nanoseconds()
  call void @run_step(ptr %pool, ptr %step)
  %end = call i64 @nanoseconds()
  %elapsed = sub i64 %end, %start
  %number.at = getelementptr %Step, ptr %step, i32 0, i32 3
  %number = load i32, ptr %number.at
  %row = getelementptr <2 x i64>, ptr %times, i32 %number
  %old = load <2 x i64>, ptr %row, align 8
  %gain = insertelement <2 x i64> <i64 1, i64 0>, i64 %elapsed, i32 1
  %new = add <2 x i64> %old, %gain
  store <2 x i64> %new, ptr %row, align 8
  ret void
}

define i1 @thunkd_run_steps(ptr %pool, ptr %steps, i64 %count) {
entry:
  %times.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_times
  %times = load ptr, ptr %times.at
  %profiling = icmp ne ptr %times, null
  br label %test
test:
  %index = phi i64 [ 0, %entry ], [ %next, %plain ], [ %next, %timed ]
  %stopped = call i1 @stopped(ptr %pool)
  %finished = icmp eq i64 %index, %count
  %leave = or i1 %stopped, %finished
  br i1 %leave, label %done, label %choose
choose:
  %step = getelementptr %Step, ptr %steps, i64 %index
  %next = add i64 %index, 1
  %number.at = getelementptr %Step, ptr %step, i32 0, i32 3
  %number = load i32, ptr %number.at
  %current.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_step_number
  store atomic i32 %number, ptr %current.at monotonic, align 4
  br i1 %profiling, label %timed, label %plain
plain:
  call void @run_step(ptr %pool, ptr %step)
  br label %test
timed:
  call void @time_step(ptr %pool, ptr %step, ptr %times)
  br label %test
done:
  ret i1 %stopped
}

; Calls an executable's entry in the default floating-point environment, whatever a library has set on this thread.
define i32 @thunkd_launch(ptr %pool, ptr %entry, ptr %bases) {
  %environment = alloca [64 x i8], align 16
  %saved = call i32 @fegetenv(ptr %environment)
  %reset = call i32 @fesetenv(ptr $FE_DFL_ENV)
  %running.at = getelementptr %Pool, ptr %pool, i32 0, $Pool_running
  store atomic i32 1, ptr %running.at monotonic, align 4
  %stopped = call i1 %entry(ptr %pool, ptr %bases)
  store atomic i32 0, ptr %running.at monotonic, align 4
  %restored = call i32 @fesetenv(ptr %environment)
  %status = zext i1 %stopped to i32
  ret i32 %status
}
