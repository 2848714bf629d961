//! A kernel with planted bugs. Before each report it prints what the runner is to find in it:
//! `planted KIND|SIZE|OFFSET|FILE|ALLOCATED|FREED|FOUND`, with 0 for a line that does not apply.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::alloc::{Layout, alloc, dealloc, realloc};
use alloc::boxed::Box;
use alloc::vec;
use core::hint::black_box;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use framewright::debug::Inspect;
use framewright::platform::{Cpus, Native};
use framewright::vm::KernelSpace;
use framewright::{Cache, Config, CpuId, GIB, KIB, Memory, Object, TaskId};
use machine::{Boot, fault, paging, println};

/// One CPU, on which task 7 runs.
struct Running;

impl Cpus for Running {
    fn id() -> CpuId {
        CpuId::new(0)
    }

    fn task() -> Option<TaskId> {
        Some(TaskId::new(7))
    }
}

type Machine = Native<Running>;

#[global_allocator]
static MEMORY: Memory<Machine> = Memory::new();
static SPACE: KernelSpace<Machine> = KernelSpace::new(MEMORY.frames());
static INODES: Cache<[u8; 45], Machine> = Cache::new("inode", MEMORY.frames());
static REPORTS: AtomicUsize = AtomicUsize::new(0);

/// Of each tier of the heap, and at its edges.
const SIZES: [usize; 9] = [1, 7, 8, 100, 1000, 1025, 4096, 5000, 5 * 4096 + 1];

machine::entry!(main);

/// The value, and the line that made it.
macro_rules! at {
    ($value:expr) => {
        ($value, line!())
    };
}

fn main(boot: Boot) {
    // SAFETY: nothing outside the image is in use yet. The map is the machine's own, and the direct map covers it.
    unsafe {
        paging::enable();
        paging::map_all_ram(boot.regions);
        MEMORY.init(boot.regions, Config::at_offset(paging::DIRECT_MAP as usize)).unwrap();
    }
    MEMORY.frames().on_misuse(|misuse| {
        println!("{misuse}");
        REPORTS.fetch_add(1, Relaxed);
    });
    match boot.command_line.split(' ').next().unwrap_or_default() {
        "debug_names_one_byte_before_or_after_a_block" => SIZES.into_iter().for_each(overflows),
        "debug_names_a_late_write_and_a_late_second_free" => SIZES.into_iter().for_each(late_uses),
        "debug_names_bugs_in_caches_and_frames" => caches_and_frames(),
        "debug_names_the_largest_leak_first" => leaks(),
        "debug_names_the_instruction_that_hits_a_guard_page" => guard_pages(),
        "debug_walk_stops_at_the_end_of_a_stack" => wild_frame_pointers(),
        name => panic!("no scenario is called {name:?}"),
    }
    assert_eq!(REPORTS.load(Relaxed), 0, "a report was false");
    MEMORY.validate().unwrap();
}

/// Says what the one report since the last call should have been.
fn expect(kind: &str, size: usize, offset: isize, [allocated, freed, found]: [u32; 3]) {
    println!("planted {kind}|{size}|{offset}|{}|{allocated}|{freed}|{found}", file!());
    assert_eq!(REPORTS.swap(0, Relaxed), 1);
}

fn bytes(size: usize) -> Layout {
    Layout::array::<u8>(size).unwrap()
}

fn other_calls(size: usize) {
    (0..500)
        .for_each(|turn| drop(black_box(vec![0_u8; if turn % 2 == 0 { size } else { 1 + turn }])));
}

fn overflows(size: usize) {
    for (kind, offset) in [("overflow", size as isize), ("underflow", -1)] {
        // SAFETY: the planted bugs, which hit only red zones.
        unsafe {
            let (block, allocated) = at!(alloc(bytes(size)));
            block.wrapping_offset(offset).write_volatile(0);
            let (_, found) = at!(MEMORY.check_blocks().unwrap_err());
            expect(kind, size, offset, [allocated, 0, found]);

            block.wrapping_offset(offset).write_volatile(0);
            let (block, moved) = at!(realloc(block, bytes(size), size + 1));
            expect(kind, size, offset, [allocated, 0, moved]);

            let offset = offset + isize::from(offset > 0);
            block.wrapping_offset(offset).write_volatile(0);
            let (_, found) = at!(dealloc(block, bytes(size + 1)));
            expect(kind, size + 1, offset, [moved, 0, found]);
        }
    }
}

fn late_uses(size: usize) {
    // SAFETY: the planted bugs, on a block that stays in quarantine.
    unsafe {
        let (block, allocated) = at!(alloc(bytes(size)));
        let (_, freed) = at!(dealloc(block, bytes(size)));
        other_calls(size.min(2000));
        let (_, again) = at!(dealloc(block, bytes(size)));
        expect("double free", size, 0, [allocated, freed, again]);

        block.add(size - 1).write_volatile(0);
        MEMORY.frames().drain();
        expect("write after free", size, size as isize - 1, [allocated, freed, 0]);
    }
}

fn caches_and_frames() {
    // SAFETY: the planted bugs, which hit a red zone, an object in quarantine and a free frame.
    unsafe {
        let (inode, allocated) = at!(INODES.alloc([0; 45]).unwrap());
        let stale = Object::into_raw(inode);
        stale.cast::<u8>().add(45).write_volatile(0);
        let (_, freed) = at!(drop(INODES.object_from_raw(stale)));
        expect("overflow", 45, 45, [allocated, 0, freed]);

        (0..500).for_each(|_| drop(INODES.alloc([0; 45])));
        stale.cast::<u8>().add(3).write_volatile(0);
        MEMORY.check_blocks().unwrap_err();
        expect("write after free", 45, 3, [allocated, freed, 0]);

        let (frame, allocated) = at!(MEMORY.frames().alloc().unwrap());
        let (start, stale) = (frame.start(), frame.as_ptr().unwrap().cast::<u8>());
        let (_, freed) = at!(drop(frame));
        let (_, again) = at!(MEMORY.frames().free(start, 1).unwrap_err());
        expect("double free", 4096, 0, [allocated, freed, again]);
        stale.add(100).write_volatile(0);
        assert_eq!(MEMORY.frames().alloc().unwrap().start(), start);
        expect("write after free", 4096, 100, [allocated, freed, 0]);
    }
}

fn leaks() {
    let _before = black_box((vec![0_u8; 1 << 20], MEMORY.frames().request(300).alloc()));
    MEMORY.mark();
    let mut lines = [0; 3];
    for turn in 0..200 {
        let _passing = black_box(vec![0_u8; 3000 + turn]);
        lines[1] = at!(Box::leak(black_box(Box::new([0_u8; 96])))).1;
        lines[2] = at!(Object::into_raw(INODES.alloc([0; 45]).unwrap())).1;
        if turn % 10 == 0 {
            lines[0] = at!(MEMORY.frames().request(2).alloc_raw()).1;
        }
    }
    let groups = [
        "163840 bytes in 20 blocks (frames)",
        "19200 bytes in 200 blocks (heap)",
        "9000 bytes in 200 blocks (inode)",
    ];
    let leaks = MEMORY.leaks();
    assert_eq!(leaks.bytes().get(), 163_840 + 19_200 + 9_000, "{leaks}");
    println!("{leaks}");
    println!(
        "leaked {}|{}|{}|{}|{}|{}|{}",
        file!(),
        groups[0],
        lines[0],
        groups[1],
        lines[1],
        groups[2],
        lines[2]
    );
}

fn start_space() {
    // SAFETY: nothing else uses these addresses, and the machine's tables lie in its image.
    unsafe { SPACE.init_running(paging::SCRATCH, GIB) }.unwrap();
}

fn guard_pages() {
    start_space();
    MEMORY.guard_blocks(&SPACE, 1);
    fault::on_stray_read(|address, instruction| {
        println!("{}", MEMORY.explain_fault(address, instruction).unwrap());
        REPORTS.fetch_add(1, Relaxed);
    });
    MEMORY.mark();
    for size in SIZES {
        // SAFETY: the planted bugs. The reads fault, and the write hits a red zone.
        unsafe {
            let (block, allocated) = at!(alloc(bytes(size)));
            block.write_bytes(1, size);
            let (_, found) = at!(machine::stray_read!(block.add(size)));
            expect("overflow", size, size as isize, [allocated, 0, found]);
            block.sub(1).write_volatile(0);
            let (_, freed) = at!(dealloc(block, bytes(size)));
            expect("underflow", size, -1, [allocated, 0, freed]);
            other_calls(size.min(2000));
            let (_, found) = at!(machine::stray_read!(block.add(size / 2)));
            expect("use after free", size, size as isize / 2, [allocated, freed, found]);
            let (_, again) = at!(dealloc(block, bytes(size)));
            expect("double free", size, 0, [allocated, freed, again]);
        }
    }
    MEMORY.guard_blocks(&SPACE, 8);
    let blocks = [(); 400].map(|()| Box::new(0_u64));
    let guarded = blocks
        .iter()
        .filter(|it| SPACE.translate((&raw const ***it).addr() as u64).is_some())
        .count();
    assert!((45..=55).contains(&guarded), "{guarded} of 400 blocks are guarded");
    let heap = MEMORY
        .leaks()
        .groups()
        .iter()
        .filter(|it| it.owner == "heap")
        .map(|it| it.bytes.get())
        .sum::<u64>();
    assert!(heap == 3200 && MEMORY.leaks().bytes().get() <= heap + 3 * 4096, "{}", MEMORY.leaks());
}

/// The stack ends at a guard page, and the outermost frame pointer leads to its edge, into it, or nowhere.
fn wild_frame_pointers() {
    static FRAME: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn allocate() {
        drop(black_box(Box::new(1)));
    }

    fn call_with_the_frame_pointer() {
        macro_rules! call {
            ($($arch:literal: $register:tt $code:literal),*) => {$(
                #[cfg(target_arch = $arch)]
                // SAFETY: calls a C function, and puts the frame pointer back.
                unsafe { core::arch::asm!($code, sym allocate, in($register) FRAME.load(Relaxed), clobber_abi("C")) };
            )*};
        }
        call!(
            "x86_64": "rax" "push rbp; push rbp; mov rbp, rax; call {}; pop rbp; pop rbp",
            "x86": "eax" "push ebp; mov ebp, eax; call {}; pop ebp",
            "aarch64": "x0" "str x29, [sp, #-16]!; mov x29, x0; bl {}; ldr x29, [sp], #16",
            "riscv64": "a0" "addi sp, sp, -16; sd s0, (sp); mv s0, a0; call {}; ld s0, (sp); addi sp, sp, 16"
        );
    }

    start_space();
    let stack = SPACE.stack(64 * KIB, "task", 0).unwrap();
    let top = stack.top().addr().get();
    for frame in [0, 1, top - 8, top, top + 8, top + 16, top + 4096, usize::MAX - 15] {
        FRAME.store(frame, Relaxed);
        // SAFETY: nothing else runs on the stack, and this kernel's allocator does not ask for the CPU.
        let fault =
            unsafe { fault::run_on_stack(stack.top().as_ptr(), call_with_the_frame_pointer) };
        assert_eq!(fault, None);
    }
}
