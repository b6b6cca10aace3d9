; The functions that an exported model's header declares. They need the C library and nothing else.
;
; A run numbers the blocks of all its launches in one sequence. Each thread takes the next number, waits until the
; blocks of all earlier launches are done, and runs its own. So any number of threads does, and one that fails to
; start or is slow holds up no block but the one that it has taken.
;
; library.py fills in the words that start with a dollar sign.

%Head = type { i64, i64, i64, i64 }    ; of the weights: magic number, version, fingerprint, checksum
%Launch = type { ptr, i64, i64, i64 }  ; kernel, first argument, the number of its first block and of the next launch's
%Argument = type { i64, i64 }          ; the position of an address among a run's bases, and what to add to it
; The blocks that have been taken, those that are done, the threads that have started, and the workspace.
; The first two have cache lines of their own.
%Run = type { i64, [15 x i64], i64, [15 x i64], i64, ptr }
; A workspace that no run is using, or null. Then the file of weights, on a new cache line.
%Handle = type { ptr, [7 x i64], [0 x i8] }

@launches = private constant $launches
@arguments = private constant $arguments
@sizes = private constant $sizes  ; in bytes, of the inputs and then the outputs
@for_reading = private constant [3 x i8] c"rb\00"
@messages = private constant $messages
$texts

declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @fopen(ptr, ptr)
declare i64 @fread(ptr, i64, i64, ptr)
declare i32 @ferror(ptr)
declare i32 @fclose(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @sched_yield()

attributes #1 = { nounwind $baseline }

define i32 @${name}_load(ptr %path, ptr %result) #1 {
entry:
  %begun = call i32 @begin_loading(ptr %path, ptr %result)
  %may = icmp eq i32 %begun, $OK
  br i1 %may, label %open, label %refuse
refuse:
  ret i32 %begun
open:
  %stream = call ptr @fopen(ptr %path, ptr @for_reading)
  %absent = icmp eq ptr %stream, null
  br i1 %absent, label %end, label %read
read:
  %file = call ptr @file_of(ptr %result)
  %most = add i64 $file_bytes, 1  ; which shows a file that is too long
  %size = call i64 @fread(ptr %file, i64 1, i64 %most, ptr %stream)
  %error = call i32 @ferror(ptr %stream)
  call i32 @fclose(ptr %stream)
  %unread = icmp ne i32 %error, 0
  br i1 %unread, label %end, label %check
check:
  %checked = call i32 @check_weights(ptr %file, i64 %size)
  br label %end
end:
  %code = phi i32 [ $ERROR_FILE, %open ], [ $ERROR_FILE, %read ], [ %checked, %check ]
  call void @end_loading(i32 %code, ptr %result)
  ret i32 %code
}

define i32 @${name}_load_memory(ptr %bytes, i64 %size, ptr %result) #1 {
entry:
  %begun = call i32 @begin_loading(ptr %bytes, ptr %result)
  %may = icmp eq i32 %begun, $OK
  br i1 %may, label %check, label %refuse
refuse:
  ret i32 %begun
check:
  %code = call i32 @check_weights(ptr %bytes, i64 %size)
  %good = icmp eq i32 %code, $OK
  br i1 %good, label %copy, label %end
copy:
  %file = call ptr @file_of(ptr %result)
  call ptr @memcpy(ptr %file, ptr %bytes, i64 %size)
  br label %end
end:
  call void @end_loading(i32 %code, ptr %result)
  ret i32 %code
}

define void @${name}_free(ptr %handle) #1 {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %exit, label %release
release:
  %workspace = load ptr, ptr %handle
  call void @free(ptr %workspace)
  call void @free(ptr %handle)
  br label %exit
exit:
  ret void
}

define ptr @${name}_message(i32 %code) #1 {
  %known = icmp ult i32 %code, $code_count
  %row = select i1 %known, i32 %code, i32 $code_count
  %at = getelementptr ptr, ptr @messages, i32 %row
  %text = load ptr, ptr %at
  ret ptr %text
}

; A run takes the handle's workspace if no other has it, and otherwise makes one. The last to end leaves its own there.
define i32 @${name}_run(ptr %handle, $parameters) #1 {
entry:
  %bases = alloca [$base_count x ptr]
  %tensors = getelementptr ptr, ptr %bases, i64 $first_tensor
  $store_parameters
  %loaded = icmp ne ptr %handle, null
  %usable = call i1 @check_tensors(ptr %tensors)
  %may = and i1 %loaded, %usable
  br i1 %may, label %take, label %refuse
refuse:
  ret i32 $ERROR_ARGUMENT
take:
  %idle = atomicrmw xchg ptr %handle, ptr null acq_rel
  %taken = icmp eq ptr %idle, null
  br i1 %taken, label %make, label %run
make:
  %new = call ptr @allocate(i64 $workspace_bytes)
  %full = icmp eq ptr %new, null
  br i1 %full, label %give_up, label %run
give_up:
  ret i32 $ERROR_MEMORY
run:
  %workspace = phi ptr [ %idle, %take ], [ %new, %make ]
  %file = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %with_weights = insertvalue [3 x ptr] zeroinitializer, ptr %file, 1
  %own_bases = insertvalue [3 x ptr] %with_weights, ptr %workspace, 2
  store [3 x ptr] %own_bases, ptr %bases
  call void @fill_arguments(ptr %bases, ptr %workspace)
  call void @run_on_threads(ptr %workspace)
  %status = load i32, ptr %workspace
  %spare = atomicrmw xchg ptr %handle, ptr %workspace acq_rel
  call void @free(ptr %spare)
  %in_range = icmp eq i32 %status, 0
  %code = select i1 %in_range, i32 $OK, i32 $ERROR_RANGE
  ret i32 %code
}

; Null if there is no room.
define internal ptr @allocate(i64 %size) #1 {
  %at = alloca ptr
  %error = call i32 @posix_memalign(ptr %at, i64 64, i64 %size)
  %failed = icmp ne i32 %error, 0
  %address = load ptr, ptr %at
  %result = select i1 %failed, ptr null, ptr %address
  ret ptr %result
}

define internal i1 @cpu_will_do() #1 {
entry:
  $cpu_check
}

; Put an empty handle at %result, or null if it cannot be done.
define internal i32 @begin_loading(ptr %source, ptr %result) #1 {
entry:
  %nowhere = icmp eq ptr %result, null
  br i1 %nowhere, label %exit, label %clear
clear:
  store ptr null, ptr %result
  %nothing = icmp eq ptr %source, null
  br i1 %nothing, label %exit, label %ask
ask:
  %will_do = call i1 @cpu_will_do()
  br i1 %will_do, label %make, label %exit
make:
  %size = add i64 $file_bytes, 128
  %handle = call ptr @allocate(i64 %size)
  %full = icmp eq ptr %handle, null
  br i1 %full, label %exit, label %give
give:
  store ptr null, ptr %handle
  store ptr %handle, ptr %result
  ret i32 $OK
exit:
  %code = phi i32 [ $ERROR_ARGUMENT, %entry ], [ $ERROR_ARGUMENT, %clear ], [ $ERROR_CPU, %ask ], [ $ERROR_MEMORY, %make ]
  ret i32 %code
}

define internal ptr @file_of(ptr %result) #1 {
  %handle = load ptr, ptr %result
  %file = getelementptr %Handle, ptr %handle, i64 0, i32 2
  ret ptr %file
}

define internal void @end_loading(i32 %code, ptr %result) #1 {
entry:
  %good = icmp eq i32 %code, $OK
  br i1 %good, label %exit, label %undo
undo:
  %handle = load ptr, ptr %result
  call void @free(ptr %handle)
  store ptr null, ptr %result
  br label %exit
exit:
  ret void
}

define internal i32 @check_weights(ptr %file, i64 %size) #1 {
entry:
  %tiny = icmp ult i64 %size, 8
  br i1 %tiny, label %foreign, label %magic
magic:
  %first = load i64, ptr %file, align 1
  %ours = icmp eq i64 %first, $magic
  br i1 %ours, label %head, label %foreign
head:
  %headless = icmp ult i64 %size, $head_bytes
  br i1 %headless, label %damaged, label %version
version:
  %fields = load %Head, ptr %file, align 1
  %written_as = extractvalue %Head %fields, 1
  %readable = icmp eq i64 %written_as, $version
  br i1 %readable, label %model, label %other_version
model:
  %written_for = extractvalue %Head %fields, 2
  %matches = icmp eq i64 %written_for, $fingerprint
  br i1 %matches, label %length, label %other_model
length:
  %whole = icmp eq i64 %size, $file_bytes
  br i1 %whole, label %contents, label %damaged
contents:
  %expected = extractvalue %Head %fields, 3
  %sum = call i64 @checksum(ptr %file)
  %intact = icmp eq i64 %sum, %expected
  br i1 %intact, label %good, label %damaged
good:
  ret i32 $OK
foreign:
  ret i32 $ERROR_FORMAT
other_version:
  ret i32 $ERROR_VERSION
other_model:
  ret i32 $ERROR_MISMATCH
damaged:
  ret i32 $ERROR_DAMAGED
}

; As weights.py has it.
define internal i64 @checksum(ptr %file) #1 {
entry:
  br label %loop
loop:
  %offset = phi i64 [ $head_bytes, %entry ], [ %next, %add ]
  %sum = phi i64 [ 0, %entry ], [ %new_sum, %add ]
  %more = icmp ult i64 %offset, $file_bytes
  br i1 %more, label %add, label %exit
add:
  %at = getelementptr i8, ptr %file, i64 %offset
  %word = load i64, ptr %at, align 1
  %high = lshr i64 %word, 32
  %folded = xor i64 %word, %high
  %even = lshr i64 %offset, 2
  %factor = or i64 %even, 1
  %term = mul i64 %folded, %factor
  %new_sum = add i64 %sum, %term
  %next = add i64 %offset, 8
  br label %loop
exit:
  ret i64 %sum
}

; Where a tensor starts and ends.
define internal [2 x i64] @span(ptr %tensors, i64 %i) #1 {
  %start.at = getelementptr i64, ptr %tensors, i64 %i
  %start = load i64, ptr %start.at
  %size.at = getelementptr i64, ptr @sizes, i64 %i
  %size = load i64, ptr %size.at
  %end = add i64 %start, %size
  %half = insertvalue [2 x i64] poison, i64 %start, 0
  %span = insertvalue [2 x i64] %half, i64 %end, 1
  ret [2 x i64] %span
}

; Whether each tensor with elements has an address, and no output shares a byte with a tensor before it.
define internal i1 @check_tensors(ptr %tensors) #1 {
entry:
  br label %tensor
tensor:
  %i = phi i64 [ 0, %entry ], [ %next_i, %advance ]
  %span = call [2 x i64] @span(ptr %tensors, i64 %i)
  %start = extractvalue [2 x i64] %span, 0
  %end = extractvalue [2 x i64] %span, 1
  %has_elements = icmp ne i64 %start, %end
  %is_null = icmp eq i64 %start, 0
  %missing = and i1 %has_elements, %is_null
  %is_input = icmp ult i64 %i, $input_count
  %others = select i1 %is_input, i64 0, i64 %i
  br i1 %missing, label %bad, label %other
other:
  %j = phi i64 [ 0, %tensor ], [ %next_j, %compare ]
  %more_j = icmp ult i64 %j, %others
  br i1 %more_j, label %compare, label %advance
compare:
  %other_span = call [2 x i64] @span(ptr %tensors, i64 %j)
  %other_start = extractvalue [2 x i64] %other_span, 0
  %other_end = extractvalue [2 x i64] %other_span, 1
  %shared_start = call i64 @llvm.umax.i64(i64 %start, i64 %other_start)
  %shared_end = call i64 @llvm.umin.i64(i64 %end, i64 %other_end)
  %overlap = icmp ult i64 %shared_start, %shared_end
  %next_j = add i64 %j, 1
  br i1 %overlap, label %bad, label %other
advance:
  %next_i = add i64 %i, 1
  %more_i = icmp ult i64 %next_i, $tensor_count
  br i1 %more_i, label %tensor, label %good
good:
  ret i1 true
bad:
  ret i1 false
}

declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)

define internal void @fill_arguments(ptr %bases, ptr %workspace) #1 {
entry:
  %words = getelementptr i8, ptr %workspace, i64 $arguments_at
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %argument.at = getelementptr %Argument, ptr @arguments, i64 %i
  %argument = load %Argument, ptr %argument.at
  %position = extractvalue %Argument %argument, 0
  %offset = extractvalue %Argument %argument, 1
  %base.at = getelementptr i64, ptr %bases, i64 %position
  %base = load i64, ptr %base.at
  %word = add i64 %base, %offset
  %word.at = getelementptr i64, ptr %words, i64 %i
  store i64 %word, ptr %word.at
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, $argument_count
  br i1 %more, label %loop, label %exit
exit:
  ret void
}

; The threads last for one run, so a model at rest has none, and a forked child needs no care.
define internal void @run_on_threads(ptr %workspace) #1 {
entry:
  %run = alloca %Run
  %helpers = alloca [$threads x i64]
  %fresh = insertvalue %Run zeroinitializer, ptr %workspace, 5
  store %Run %fresh, ptr %run
  br i1 $is_alone, label %by_itself, label %start  ; a constant, so a model of one thread does not refer to pthreads
by_itself:
  call ptr @work(ptr %run)
  ret void
start:
  %count = phi i64 [ 0, %entry ], [ %one_more, %create ]
  %one_more = add i64 %count, 1
  %wanted = icmp ult i64 %one_more, $threads
  br i1 %wanted, label %create, label %share
create:
  %helper.at = getelementptr i64, ptr %helpers, i64 %count
  %error = call i32 @pthread_create(ptr %helper.at, ptr null, ptr @work, ptr %run)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %start, label %share
share:
  call ptr @work(ptr %run)
  br label %end
end:
  %i = phi i64 [ 0, %share ], [ %next, %join ]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %join, label %exit
join:
  %joined.at = getelementptr i64, ptr %helpers, i64 %i
  %helper = load i64, ptr %joined.at
  call i32 @pthread_join(i64 %helper, ptr null)
  %next = add i64 %i, 1
  br label %end
exit:
  ret void
}

define internal ptr @work(ptr %run) #1 {
entry:
  %done = getelementptr %Run, ptr %run, i64 0, i32 2
  %started = getelementptr %Run, ptr %run, i64 0, i32 4
  %workspace.at = getelementptr %Run, ptr %run, i64 0, i32 5
  %workspace = load ptr, ptr %workspace.at
  %words = getelementptr i8, ptr %workspace, i64 $arguments_at
  %scratches = getelementptr i8, ptr %workspace, i64 $scratch_at
  %self = atomicrmw add ptr %started, i64 1 monotonic
  %scratch = getelementptr [$scratch_bytes x i8], ptr %scratches, i64 %self
  br label %take
take:
  %last = phi ptr [ @launches, %entry ], [ %launch, %compute ]
  %number = atomicrmw add ptr %run, i64 1 monotonic
  %any = icmp ult i64 %number, $blocks
  br i1 %any, label %find, label %exit
find:
  %launch = phi ptr [ %last, %take ], [ %following, %find ]
  %following = getelementptr %Launch, ptr %launch, i64 1
  %fields = load %Launch, ptr %launch
  %first = extractvalue %Launch %fields, 2
  %end = extractvalue %Launch %fields, 3
  %beyond = icmp uge i64 %number, %end
  br i1 %beyond, label %find, label %wait
wait:
  %finished = load atomic i64, ptr %done acquire, align 8
  %ready = icmp uge i64 %finished, %first
  br i1 %ready, label %compute, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
compute:
  %kernel = extractvalue %Launch %fields, 0
  %position = extractvalue %Launch %fields, 1
  %arguments = getelementptr i64, ptr %words, i64 %position
  %block = sub i64 %number, %first
  call void %kernel(ptr %arguments, i64 %block, ptr %scratch)
  atomicrmw add ptr %done, i64 1 release
  br label %take
exit:
  ret ptr null
}

; The kernel for an output that is an input, a weight or another output.
define internal void @copy(ptr %arguments, i64 %block, ptr %scratch) #1 {
  %fields = load { ptr, ptr, i64 }, ptr %arguments
  %destination = extractvalue { ptr, ptr, i64 } %fields, 0
  %source = extractvalue { ptr, ptr, i64 } %fields, 1
  %size = extractvalue { ptr, ptr, i64 } %fields, 2
  call ptr @memcpy(ptr %destination, ptr %source, i64 %size)
  ret void
}
