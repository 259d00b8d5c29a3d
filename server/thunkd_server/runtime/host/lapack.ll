; Library steps. The first argument of each is the address of its entry in the executable's CallTable.

%Entry = type { ptr, ptr }  ; the step that does the work, and its plan

define void @thunkd_library(ptr %arguments, i32 %block, ptr %local) {
  %entry = load ptr, ptr %arguments
  %step = load ptr, ptr %entry
  call void %step(ptr %arguments, i32 %block, ptr %local)
  ret void
}

; Calls a LAPACK routine on one block's share of a batch. lapack.py builds the plan.
; Every parameter of such a routine is a pointer, so one call with 16 of them serves all.
%Parameter = type { i64, i64, i64, i64 }  ; the step's argument (0 for none), an offset, strides by matrix and by block
%Plan = type { ptr, i64, i64, [16 x %Parameter] }  ; the routine, the batch size, the block count

define void @thunkd_lapack(ptr %arguments, i32 %block.narrow, ptr %local) {
start:
  %pointers = alloca [16 x i64]
  %entry = load ptr, ptr %arguments
  %plan.at = getelementptr %Entry, ptr %entry, i64 0, i32 1
  %plan = load ptr, ptr %plan.at
  %head = load { ptr, i64, i64 }, ptr %plan
  %routine = extractvalue { ptr, i64, i64 } %head, 0
  %batch = extractvalue { ptr, i64, i64 } %head, 1
  %blocks = extractvalue { ptr, i64, i64 } %head, 2
  %block = zext i32 %block.narrow to i64
  %before = mul i64 %batch, %block
  %through = add i64 %before, %batch
  %first = udiv i64 %before, %blocks
  %end = udiv i64 %through, %blocks
  br label %test
test:
  %matrix = phi i64 [ %first, %start ], [ %next.matrix, %solve ]
  %finished = icmp eq i64 %matrix, %end
  br i1 %finished, label %done, label %place
place:
  %index = phi i64 [ 0, %test ], [ %next.index, %place ]
  %parameter.at = getelementptr %Plan, ptr %plan, i64 0, i32 3, i64 %index
  %parameter = load %Parameter, ptr %parameter.at
  %source = extractvalue %Parameter %parameter, 0
  %offset = extractvalue %Parameter %parameter, 1
  %matrix.stride = extractvalue %Parameter %parameter, 2
  %block.stride = extractvalue %Parameter %parameter, 3
  %argument.at = getelementptr i64, ptr %arguments, i64 %source
  %argument = load i64, ptr %argument.at
  %is.absolute = icmp eq i64 %source, 0
  %base = select i1 %is.absolute, i64 0, i64 %argument
  %by.matrix = mul i64 %matrix, %matrix.stride
  %by.block = mul i64 %block, %block.stride
  %moved = add i64 %by.matrix, %by.block
  %origin = add i64 %base, %offset
  %pointer = add i64 %origin, %moved
  %pointer.at = getelementptr i64, ptr %pointers, i64 %index
  store i64 %pointer, ptr %pointer.at
  %next.index = add i64 %index, 1
  %placed = icmp eq i64 %next.index, 16
  br i1 %placed, label %solve, label %place
solve:
  %all = load [16 x ptr], ptr %pointers
  %p0 = extractvalue [16 x ptr] %all, 0
  %p1 = extractvalue [16 x ptr] %all, 1
  %p2 = extractvalue [16 x ptr] %all, 2
  %p3 = extractvalue [16 x ptr] %all, 3
  %p4 = extractvalue [16 x ptr] %all, 4
  %p5 = extractvalue [16 x ptr] %all, 5
  %p6 = extractvalue [16 x ptr] %all, 6
  %p7 = extractvalue [16 x ptr] %all, 7
  %p8 = extractvalue [16 x ptr] %all, 8
  %p9 = extractvalue [16 x ptr] %all, 9
  %p10 = extractvalue [16 x ptr] %all, 10
  %p11 = extractvalue [16 x ptr] %all, 11
  %p12 = extractvalue [16 x ptr] %all, 12
  %p13 = extractvalue [16 x ptr] %all, 13
  %p14 = extractvalue [16 x ptr] %all, 14
  %p15 = extractvalue [16 x ptr] %all, 15
  call void %routine(ptr %p0, ptr %p1, ptr %p2, ptr %p3, ptr %p4, ptr %p5, ptr %p6, ptr %p7,
                     ptr %p8, ptr %p9, ptr %p10, ptr %p11, ptr %p12, ptr %p13, ptr %p14, ptr %p15)
  %next.matrix = add i64 %matrix, 1
  br label %test
done:
  ret void
}
