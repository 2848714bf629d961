//! framewright's heap for firmware in C: one [`Heap`] behind `framewright_board.h`, whose comments are the contract of
//! each function here. `export_c_calls!` has the rest, and `build` hides the C library's names unless they are asked for.

#![no_std]
#![allow(non_camel_case_types, reason = "exported types have the names that C sees")]

mod debug;
mod hooks;
mod machine;
mod record;

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_void;
use core::ptr;

use framewright::Capabilities;
use framewright::arena::{Bank, BankId, CCalls, Demand, Heap, Stats, c_exports};
use record::CALLS;

/// The heap's calls, with a look at the watermark around each request.
struct Watched;

framewright::export_c_calls!(Watched);

// SAFETY: every call goes to the heap unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never given an empty layout.
        hooks::watch(|| unsafe { CALLS.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never given an empty layout.
        hooks::watch(|| unsafe { CALLS.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: every block of this allocator is that heap's, with the same layout.
        unsafe { CALLS.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: every block of this allocator is that heap's, with the same layout.
        hooks::watch(|| unsafe { CALLS.realloc(block, layout, size) })
    }
}

// SAFETY: each `GlobalAlloc` call above reaches the heap of `CALLS` unchanged.
unsafe impl CCalls for Watched {
    fn heap(&self) -> &Heap {
        CALLS.heap()
    }

    unsafe fn c_free(&self, block: *mut c_void) {
        // SAFETY: a live block there came from `CALLS`, and C does not use it after `free`.
        unsafe { CALLS.c_free(block) }
    }
}

fn heap() -> &'static Heap {
    CALLS.heap()
}

#[repr(C)]
struct fw_board_bank {
    start: *mut u8,
    size: usize,
    cache_line: usize,
    capabilities: u8,
    id: u8,
    rank: i8,
    on_demand_only: bool,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fw_board_add_bank(given: Option<&fw_board_bank>) -> bool {
    let Some(given) = given else { return false };
    let bank = || {
        // SAFETY: the program gives the RAM up.
        let mut bank = unsafe { Bank::from_raw(given.start, given.size) };
        if given.capabilities != 0 {
            bank = bank.with_capabilities(Capabilities::from_bits_retain(given.capabilities));
        }
        if given.on_demand_only {
            bank = bank.on_demand_only();
        }
        bank.with_cache_line(given.cache_line)
            .with_id(BankId::new(given.id))
            .with_rank(128_u8.wrapping_add_signed(given.rank))
    };
    c_exports::add_bank(heap(), bank).is_ok()
}

fn alloc_from(banks: Demand<'_>, align: usize, size: usize) -> *mut u8 {
    let Some(layout) = c_exports::layout(size, align) else { return ptr::null_mut() };
    // SAFETY: the layout is not empty.
    hooks::watch(|| unsafe {
        #[cfg(feature = "record")]
        return CALLS.alloc_from(&banks, layout);
        #[cfg(not(feature = "record"))]
        banks.alloc(layout)
    })
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_alloc_capable(capabilities: u8, align: usize, size: usize) -> *mut u8 {
    alloc_from(heap().demanding(Capabilities::from_bits_retain(capabilities)), align, size)
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_alloc_in(id: u8, align: usize, size: usize) -> *mut u8 {
    alloc_from(heap().demanding_bank(BankId::new(id)), align, size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fw_board_realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the block is the caller's, as for `realloc`.
    unsafe { Watched.c_realloc(block, size) }
}

#[repr(C)]
struct fw_board_stats {
    /// Used, free, overhead, peak and largest free.
    bytes: [usize; 5],
    failures: u32,
    misuses: u32,
}

impl From<Stats> for fw_board_stats {
    fn from(stats: Stats) -> Self {
        let Stats { used, free, overhead, peak, largest_free, failures, misuses, .. } = stats;
        let bytes = [used, free, overhead, peak, largest_free].map(|it| it.get() as usize);
        Self { bytes, failures, misuses }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fw_board_get_stats(stats: *mut fw_board_stats) {
    heap().ensure_started();
    // SAFETY: the caller has room for them.
    unsafe { stats.write(heap().stats().into()) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fw_board_get_bank_stats(index: usize, stats: *mut fw_board_stats) -> bool {
    heap().ensure_started();
    // SAFETY: the caller has room for them.
    heap().banks().nth(index).map(|bank| unsafe { stats.write(bank.stats.into()) }).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn fw_board_validate() -> bool {
    debug::fw_board_check()
        && heap().validate().inspect_err(|it| hooks::print(format_args!("{it}\n"))).is_ok()
}
