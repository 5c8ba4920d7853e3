// Calls one AArch64 kernel. Standard output is the file of shared memory. Standard input holds five words:
// that memory's address and size, the kernel's address, and the kernel's two arguments.
        .global _start
        b yield_thread          // The text starts with a jump table for sched_yield, pthread_create and pthread_detach.
        b create_thread
        ret
yield_thread:
        mov x8, #124            // sched_yield
        svc #0
        ret
create_thread:
        mov x9, x2
        mov x10, x3
        mov x0, #0
        mov x1, #0x100000
        mov x2, #3              // readable and writable
        mov x3, #0x22           // private and anonymous
        mov x4, #-1
        mov x5, #0
        mov x8, #222            // mmap
        svc #0
        add x1, x0, x1          // the top of the stack
        ldr x0, =0x50f00        // the clone flags of a thread
        mov x8, #220            // clone
        svc #0
        cbz x0, run_child
        mov x0, #0
        ret
run_child:
        mov x0, x10
        blr x9
        mov x0, #0
        b exit_thread
_start: sub sp, sp, #48
        mov x0, #0
        mov x1, sp
        mov x2, #40
        mov x8, #63             // read
        svc #0
        ldp x0, x1, [sp]
        mov x2, #7              // readable, writable and executable
        mov x3, #0x11           // shared, at this address
        mov x4, #1
        mov x5, #0
        mov x8, #222            // mmap
        svc #0
        ldr x9, [sp, #16]
        ldp x0, x1, [sp, #24]
        blr x9
        mrs x0, fpcr            // The exit status is 1 if subnormals are still being flushed.
        lsr x0, x0, #24
exit_thread:
        mov x8, #93             // exit, of this thread alone
        svc #0
