//! The names under which C finds the firmware heap. The items here are public only for the macro and for `c/board`.

use core::alloc::Layout;
use core::ffi::{c_int, c_void};
use core::fmt;
use core::ptr::NonNull;

use super::{Bank, Heap, InitError};

/// The alignment of C's `max_align_t`.
pub const MAX_ALIGN: usize = if cfg!(target_arch = "arm") { 8 } else { 16 };
/// As newlib and picolibc number it.
pub const ENOMEM: c_int = 12;

/// `struct mallinfo` of newlib and picolibc, for the banks that `malloc` draws on.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Mallinfo {
    arena: usize,
    ordblks: usize,
    smblks: usize,
    hblks: usize,
    hblkhd: usize,
    usmblks: usize,
    fsmblks: usize,
    uordblks: usize,
    fordblks: usize,
    keepcost: usize,
}

/// The layout of a request from C. An empty block takes a byte, so that it has an address of its own.
#[inline]
pub fn layout(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), align).ok()?.align_to(MAX_ALIGN).ok()
}

/// Passes a block on. If it is null, this sets `errno` to `ENOMEM` in a program that reads newlib's, or has
/// `framewright_errno.c` for picolibc's.
#[inline]
pub fn or_errno(block: *mut c_void) -> *mut c_void {
    #[cfg(all(target_os = "none", any(target_arch = "arm", target_arch = "riscv32")))]
    if block.is_null() {
        crate::weak_addresses!(framewright_errno: Option<extern "C" fn() -> *mut c_int> = fw_board_errno, __errno);
        if let Some(errno) = framewright_errno[0].or(framewright_errno[1]) {
            // SAFETY: either function gives the running thread's own `errno`.
            unsafe { errno().write(ENOMEM) };
        }
    }
    block
}

/// Gives a heap one more bank, or its first.
#[inline]
pub fn add_bank(heap: &Heap, bank: impl Fn() -> Bank) -> Result<(), InitError> {
    heap.add(bank()).or_else(|error| {
        if error == InitError::NotStarted { heap.init(bank()) } else { Err(error) }
    })
}

/// C's `malloc_usable_size`: 0 unless a live block begins there.
///
/// # Safety
///
/// If one does, it is the caller's.
#[inline]
pub unsafe fn usable_size(heap: &Heap, block: *mut c_void) -> usize {
    #[cfg(feature = "debug")]
    if let Some(layer) = heap.checked() {
        // SAFETY: a live block there is the caller's, so its header stays while it is read.
        return unsafe { layer.size_of(block.addr()) }.unwrap_or(0);
    }
    NonNull::new(block.cast()).and_then(|block| heap.usable_size(block).ok()).unwrap_or(0)
}

/// C's `mallinfo`.
#[inline]
pub fn mallinfo(heap: &Heap) -> Mallinfo {
    heap.ensure_started();
    let free = heap.plain_free();
    let [now, least, capacity] = [free.now, free.least, free.capacity].map(|it| it.get() as usize);
    Mallinfo {
        arena: capacity,
        ordblks: heap.holes().count,
        usmblks: capacity - least,
        uordblks: capacity - now,
        fordblks: now,
        ..Mallinfo::default()
    }
}

/// Gives `sink` the pieces of `text`.
pub fn write_to(sink: impl FnMut(&str), text: fmt::Arguments<'_>) {
    struct Writer<F>(F);

    impl<F: FnMut(&str)> fmt::Write for Writer<F> {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            self.0(piece);
            Ok(())
        }
    }

    // The writer never fails.
    _ = fmt::write(&mut Writer(sink), text);
}

/// Gives `print` the text of newlib's `malloc_stats`, in pieces.
#[inline]
pub fn malloc_stats(heap: &Heap, print: fn(&str)) {
    let free = heap.plain_free();
    let (all, used) = (free.capacity.get(), free.capacity.get() - free.now.get());
    for (name, bytes) in [("max system bytes", all), ("system bytes", all), ("in use bytes", used)]
    {
        write_to(print, format_args!("{name:16} = {bytes:10}\n"));
    }
}

/// Makes a firmware [`Heap`](crate::arena::Heap) the allocator of all C code in the program. Given a
/// [wrapper](crate::arena::CCalls) around one, the calls go through that.
///
/// ```no_run,standalone_crate
/// use framewright::arena::Heap;
///
/// static HEAP: Heap = Heap::new();
/// framewright::export_c_calls!(HEAP);
/// # fn main() {}
/// ```
///
/// | for | symbols |
/// |---|---|
/// | any C code | `malloc`, `calloc`, `realloc`, `free`, `aligned_alloc`, `memalign`, `posix_memalign`, `malloc_usable_size` |
/// | the rest of `<malloc.h>` | `mallinfo`, `malloc_stats`, `mallopt`, `malloc_trim`, `valloc`, `pvalloc`, `cfree` |
/// | newlib's own calls | `_malloc_r` and the other `_r` forms of those |
/// | `c/freertos/heap_framewright.c`, which takes the place of FreeRTOS's `heap_4.c` | `fw_board_…` |
///
/// The linker drops those that nothing calls. A failure sets newlib's `errno`, and picolibc's in a program that compiles
/// `c/board/framewright_errno.c`. Use the macro once, in a program for a board. If C code allocates before `main`,
/// have the heap [start itself](crate::arena::Heap::starting_with).
#[macro_export]
macro_rules! export_c_calls {
    ($heap:expr) => {
        const _: () = {
            use ::core::ffi::{c_int, c_void};

            use $crate::arena::CCalls;
            use $crate::arena::c_exports::{self, ENOMEM, Mallinfo};

            const EINVAL: c_int = 22;
            const PAGE: usize = 4096;

            fn exported_heap() -> &'static impl CCalls {
                ($heap).as_c_calls()
            }

            fn started_heap() -> &'static $crate::arena::Heap {
                exported_heap().heap().ensure_started();
                exported_heap().heap()
            }

            /// newlib's `struct _reent` begins with `errno`. It is null if that is thread-local.
            unsafe fn or_enomem(reent: *mut c_int, block: *mut c_void) -> *mut c_void {
                if block.is_null() && !reent.is_null() {
                    // SAFETY: newlib passes the calling thread's own structure.
                    unsafe { reent.write(ENOMEM) };
                }
                block
            }

            /// Unlike `fputs`, it does not allocate.
            fn to_standard_error(text: &str) {
                #[allow(clashing_extern_declarations)]
                unsafe extern "C" {
                    fn write(file: c_int, bytes: *const c_void, count: usize) -> isize;
                }
                // SAFETY: the C library only reads the text.
                unsafe { write(2, text.as_ptr().cast(), text.len()) };
            }

            $crate::export_c_calls! { @symbols
                fn malloc(size: usize) -> *mut c_void { c_exports::or_errno(exported_heap().c_malloc(size)) }
                fn calloc(count: usize, size: usize) -> *mut c_void { c_exports::or_errno(exported_heap().c_calloc(count, size)) }
                fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
                    let resized = exported_heap().c_realloc(block, size);
                    if size == 0 { resized } else { c_exports::or_errno(resized) }
                }
                fn free(block: *mut c_void) -> () { exported_heap().c_free(block) }
                fn aligned_alloc(align: usize, size: usize) -> *mut c_void { c_exports::or_errno(fw_board_alloc(align, size)) }
                fn memalign(align: usize, size: usize) -> *mut c_void { aligned_alloc(align, size) }
                fn posix_memalign(result: *mut *mut c_void, align: usize, size: usize) -> c_int {
                    if !align.is_power_of_two() || align < ::core::mem::size_of::<usize>() {
                        return EINVAL;
                    }
                    let block = fw_board_alloc(align, size);
                    if block.is_null() {
                        return ENOMEM;
                    }
                    result.write(block);
                    0
                }
                fn malloc_usable_size(block: *mut c_void) -> usize {
                    c_exports::usable_size(exported_heap().heap(), block)
                }

                fn mallinfo() -> Mallinfo { c_exports::mallinfo(exported_heap().heap()) }
                fn malloc_stats() -> () { c_exports::malloc_stats(exported_heap().heap(), to_standard_error) }
                // There is nothing to tune, and no system to give memory back to. Both say so by 0.
                fn mallopt(_parameter: c_int, _value: c_int) -> c_int { 0 }
                fn malloc_trim(_pad: usize) -> c_int { 0 }
                fn valloc(size: usize) -> *mut c_void { aligned_alloc(PAGE, size) }
                fn pvalloc(size: usize) -> *mut c_void { valloc(size.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX)) }
                fn cfree(block: *mut c_void) -> () { free(block) }

                fn _malloc_r(reent: *mut c_int, size: usize) -> *mut c_void { or_enomem(reent, malloc(size)) }
                fn _calloc_r(reent: *mut c_int, count: usize, size: usize) -> *mut c_void { or_enomem(reent, calloc(count, size)) }
                fn _realloc_r(reent: *mut c_int, block: *mut c_void, size: usize) -> *mut c_void {
                    let resized = realloc(block, size);
                    if size == 0 && !block.is_null() { resized } else { or_enomem(reent, resized) }
                }
                fn _free_r(_reent: *mut c_int, block: *mut c_void) -> () { free(block) }
                fn _memalign_r(reent: *mut c_int, align: usize, size: usize) -> *mut c_void { or_enomem(reent, aligned_alloc(align, size)) }
                fn _malloc_usable_size_r(_reent: *mut c_int, block: *mut c_void) -> usize { malloc_usable_size(block) }
                fn _mallinfo_r(_reent: *mut c_int) -> Mallinfo { mallinfo() }
                fn _malloc_stats_r(_reent: *mut c_int) -> () { malloc_stats() }
                fn _mallopt_r(_reent: *mut c_int, parameter: c_int, value: c_int) -> c_int { mallopt(parameter, value) }
                fn _malloc_trim_r(_reent: *mut c_int, pad: usize) -> c_int { malloc_trim(pad) }
                fn _valloc_r(reent: *mut c_int, size: usize) -> *mut c_void { or_enomem(reent, valloc(size)) }
                fn _pvalloc_r(reent: *mut c_int, size: usize) -> *mut c_void { or_enomem(reent, pvalloc(size)) }

                // A compiler drops the clearing of a block that goes to `free`, and an SDK may wrap `malloc`.
                fn fw_board_alloc(align: usize, size: usize) -> *mut c_void { exported_heap().c_aligned_alloc(align, size) }
                fn fw_board_add_ram(start: *mut c_void, size: usize) -> bool {
                    c_exports::add_bank(exported_heap().heap(), || $crate::arena::Bank::from_raw(start.cast(), size)).is_ok()
                }
                fn fw_board_free(block: *mut c_void) -> () { exported_heap().c_free(block) }
                fn fw_board_block_size(block: *mut c_void) -> usize { malloc_usable_size(block) }
                fn fw_board_free_bytes() -> usize { started_heap().plain_free().now.get() as usize }
                fn fw_board_least_free_bytes() -> usize { started_heap().plain_free().least.get() as usize }
                fn fw_board_reset_peak() -> () { exported_heap().heap().reset_peak() }
                fn fw_board_holes(smallest: *mut usize, largest: *mut usize) -> usize {
                    let holes = started_heap().holes();
                    smallest.write(holes.smallest.get() as usize);
                    largest.write(holes.largest.get() as usize);
                    holes.count
                }
            }
        };
    };
    (@symbols $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { $($body:tt)* })*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract that C gives the function of this name.
            unsafe { $($body)* }
        }
    )*};
}
