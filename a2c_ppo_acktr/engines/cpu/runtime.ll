; Runs compiled kernels. A queue is an array of pairs, a function and its table, that ends in a
; null. Each function returns 0 unless it has failed.

declare i32 @sched_yield()

define i32 @run_queue(ptr %first) {
entry:
  br label %next
next:
  %pair = phi ptr [%first, %entry], [%following, %call]
  %function = load ptr, ptr %pair
  %is_end = icmp eq ptr %function, null
  br i1 %is_end, label %end, label %call
call:
  %second = getelementptr ptr, ptr %pair, i64 1
  %table = load ptr, ptr %second
  %status = call i32 %function(ptr %table)
  %following = getelementptr ptr, ptr %pair, i64 2
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %next, label %end
end:
  %result = phi i32 [0, %next], [%status, %call]
  ret i32 %result
}

; Runs a queue again and again. Returns how many runs were left when one failed, or 0.
define i64 @repeat(ptr %queue, i64 %count) {
entry:
  br label %next
next:
  %left = phi i64 [%count, %entry], [%fewer, %fine]
  %status = call i32 @run_queue(ptr %queue)
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %fine, label %end
fine:
  %fewer = sub i64 %left, 1
  %goes_on = icmp sgt i64 %fewer, 0
  br i1 %goes_on, label %next, label %end
end:
  %result = phi i64 [%left, %next], [0, %fine]
  ret i64 %result
}

; Copies bytes, and moves both addresses on for the next run.
; Its table: target, source, bytes, the target's step, the source's step.
define i32 @move(ptr %table) {
  %row = load {ptr, ptr, i64, i64, i64}, ptr %table
  %target = extractvalue {ptr, ptr, i64, i64, i64} %row, 0
  %source = extractvalue {ptr, ptr, i64, i64, i64} %row, 1
  %bytes = extractvalue {ptr, ptr, i64, i64, i64} %row, 2
  %target_step = extractvalue {ptr, ptr, i64, i64, i64} %row, 3
  %source_step = extractvalue {ptr, ptr, i64, i64, i64} %row, 4
  call void @llvm.memcpy(ptr %target, ptr %source, i64 %bytes, i1 false)
  %next_target = getelementptr i8, ptr %target, i64 %target_step
  %next_source = getelementptr i8, ptr %source, i64 %source_step
  %second = getelementptr ptr, ptr %table, i64 1
  store ptr %next_target, ptr %table
  store ptr %next_source, ptr %second
  ret i32 0
}

; Spins until a counter lies between two bounds, or the patience is spent. Returns the counter.
; Now and then it yields, in case the thread that it waits for needs this core.
define i64 @spin(ptr %counter, i64 %low, i64 %high, i64 %patience) {
entry:
  br label %look
look:
  %tries = phi i64 [0, %entry], [%more, %again], [%more, %yield]
  %seen = load atomic i64, ptr %counter acquire, align 8
  %above = icmp sge i64 %seen, %low
  %below = icmp sle i64 %seen, %high
  %is_there = and i1 %above, %below
  %is_spent = icmp eq i64 %tries, %patience
  %stops = or i1 %is_there, %is_spent
  br i1 %stops, label %end, label %again
again:
  %more = add i64 %tries, 1
  %phase = and i64 %more, 32767
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
end:
  ret i64 %seen
}

; Each thread counts its finished calls in a cache line of its own. One that fails stores 2^62.
; The table of both these functions: a counter, and a value.
define i32 @signal(ptr %table) {
  %row = load {ptr, i64}, ptr %table
  %counter = extractvalue {ptr, i64} %row, 0
  %value = extractvalue {ptr, i64} %row, 1
  store atomic i64 %value, ptr %counter release, align 8
  ret i32 0
}

define i32 @wait(ptr %table) {
  %row = load {ptr, i64}, ptr %table
  %counter = extractvalue {ptr, i64} %row, 0
  %value = extractvalue {ptr, i64} %row, 1
  %seen = call i64 @spin(ptr %counter, i64 %value, i64 u0x4000000000000000, i64 -1)
  %failed = lshr i64 %seen, 62
  %status = trunc i64 %failed to i32
  ret i32 %status
}

; Runs a thread's queue, and then tells the others that it has finished (2^61) or failed (2^62).
define i32 @run_share(ptr %queue, ptr %counter) {
  %status = call i32 @run_queue(ptr %queue)
  %is_fine = icmp eq i32 %status, 0
  %value = select i1 %is_fine, i64 u0x2000000000000000, i64 u0x4000000000000000
  store atomic i64 %value, ptr %counter release, align 8
  ret i32 %status
}

; A mailbox: its state, a helper's queue, and that helper's counter. The states are 0 for idle,
; 1 for "are you there?", 2 for "I am", and 3 for "go".
%Mailbox = type {i64, ptr, ptr, [13 x i64]}

; A helper serves its mailbox until nothing has come for a while.
define void @serve(ptr %mailbox, i64 %patience) {
entry:
  br label %idle
idle:
  %seen = call i64 @spin(ptr %mailbox, i64 1, i64 3, i64 %patience)
  switch i64 %seen, label %idle [i64 0, label %end  i64 1, label %answer  i64 3, label %work]
answer:
  cmpxchg ptr %mailbox, i64 1, i64 2 acq_rel acquire
  br label %idle
work:
  %box = load %Mailbox, ptr %mailbox
  %queue = extractvalue %Mailbox %box, 1
  %counter = extractvalue %Mailbox %box, 2
  store atomic i64 0, ptr %mailbox release, align 8
  call i32 @run_share(ptr %queue, ptr %counter)
  br label %idle
end:
  ret void
}

; Runs the calls on all threads if every helper answers in time, and otherwise on this one alone.
; Its table: a queue of all calls; one that asks the helpers, one that starts them, one that sends
; them away, and one that waits for their end; this thread's own queue, and its counter.
define i32 @share(ptr %table) {
entry:
  %row = load [7 x ptr], ptr %table
  %ask = extractvalue [7 x ptr] %row, 1
  %absent = call i32 @run_queue(ptr %ask)
  %all_came = icmp eq i32 %absent, 0
  br i1 %all_came, label %together, label %alone
alone:
  %dismiss = extractvalue [7 x ptr] %row, 3
  call i32 @run_queue(ptr %dismiss)
  %everything = extractvalue [7 x ptr] %row, 0
  %status = call i32 @run_queue(ptr %everything)
  ret i32 %status
together:
  %start = extractvalue [7 x ptr] %row, 2
  call i32 @run_queue(ptr %start)
  %own = extractvalue [7 x ptr] %row, 5
  %counter = extractvalue [7 x ptr] %row, 6
  %own_status = call i32 @run_share(ptr %own, ptr %counter)
  %join = extractvalue [7 x ptr] %row, 4
  %their_status = call i32 @run_queue(ptr %join)
  %both = or i32 %own_status, %their_status
  ret i32 %both
}

; Waits for a helper's answer. Its table: the mailbox, and the patience.
define i32 @hear(ptr %table) {
  %row = load {ptr, i64}, ptr %table
  %mailbox = extractvalue {ptr, i64} %row, 0
  %patience = extractvalue {ptr, i64} %row, 1
  %seen = call i64 @spin(ptr %mailbox, i64 2, i64 2, i64 %patience)
  %is_absent = icmp ne i64 %seen, 2
  %status = zext i1 %is_absent to i32
  ret i32 %status
}

; Waits for a helper's end, even a bad one. Its table: the helper's counter.
define i32 @join(ptr %table) {
  %counter = load ptr, ptr %table
  call i64 @spin(ptr %counter, i64 u0x2000000000000000, i64 u0x4000000000000000, i64 -1)
  ret i32 0
}
