//! Which banks of a [`Heap`] a request may use, and the `GlobalAlloc` calls.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use super::bank::Role;
use super::{BankId, Heap};
use crate::Capabilities;

/// A choice of banks.
pub(super) trait Selector: Copy {
    fn admits(self, bank: &Role) -> bool;

    #[inline(always)]
    fn alloc(self, heap: &Heap, layout: Layout) -> *mut u8 {
        or_null(heap.alloc_in(self, layout))
    }

    /// What a failure is reported with.
    fn capabilities(self) -> Capabilities;
}

/// The request of a `Box` or a `Vec`. It has a type of its own, so that it carries no arguments.
#[derive(Clone, Copy)]
pub(super) struct Plain;

impl Selector for Plain {
    #[inline(always)]
    fn alloc(self, heap: &Heap, layout: Layout) -> *mut u8 {
        heap.alloc_plain(layout)
    }

    #[inline]
    fn admits(self, bank: &Role) -> bool {
        bank.is_open()
    }

    #[inline]
    fn capabilities(self) -> Capabilities {
        Capabilities::empty()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Wanted {
    capabilities: Capabilities,
    id: Option<BankId>,
}

impl Selector for Wanted {
    #[inline]
    fn admits(self, bank: &Role) -> bool {
        match self.id {
            Some(id) => bank.id == id,
            None if self.capabilities.is_empty() => bank.is_open(),
            None => bank.capabilities.contains(self.capabilities),
        }
    }

    #[inline]
    fn capabilities(self) -> Capabilities {
        self.capabilities
    }
}

/// A [`Heap`] restricted to some of its banks, from [`Heap::demanding`] or [`Heap::demanding_bank`].
///
/// It is a `GlobalAlloc`, and with an `allocator-api2` feature an `Allocator`. Its blocks may be freed
/// through the heap or any other handle on it.
#[derive(Clone, Copy, Debug)]
pub struct Demand<'a> {
    pub(super) heap: &'a Heap,
    pub(super) wanted: Wanted,
}

impl Heap {
    /// An allocator that uses only the banks with all of `capabilities`, also when a block has to
    /// move. With no capabilities its requests are plain ones. Takes constant time.
    #[must_use]
    pub const fn demanding(&self, capabilities: Capabilities) -> Demand<'_> {
        Demand { heap: self, wanted: Wanted { capabilities, id: None } }
    }

    /// An allocator that uses only the bank [with this `id`](super::Bank::with_id), also when a block
    /// has to move. Its requests fail while the heap has no such bank. Takes constant time.
    #[must_use]
    pub const fn demanding_bank(&self, id: BankId) -> Demand<'_> {
        Demand { heap: self, wanted: Wanted { capabilities: Capabilities::empty(), id: Some(id) } }
    }
}

#[inline]
pub(super) fn or_null(block: Option<NonNull<[u8]>>) -> *mut u8 {
    block.map_or(ptr::null_mut(), |block| block.as_ptr().cast())
}

macro_rules! allocator {
    ($type:ty, |$this:ident| $heap:expr, $banks:expr, $free:ident) => {
        // SAFETY: blocks fit their layouts and do not overlap, and nothing here unwinds.
        unsafe impl GlobalAlloc for $type {
            #[inline]
            unsafe fn alloc(&$this, layout: Layout) -> *mut u8 {
                $banks.alloc($heap, layout)
            }

            #[inline]
            unsafe fn alloc_zeroed(&$this, layout: Layout) -> *mut u8 {
                or_null($heap.alloc_zeroed_in($banks, layout))
            }

            #[inline]
            unsafe fn dealloc(&$this, block: *mut u8, layout: Layout) {
                // SAFETY: `GlobalAlloc` takes back only a block that its owner has finished with.
                unsafe { $heap.$free(block.addr(), layout.size()) }
            }

            #[inline]
            unsafe fn realloc(&$this, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
                let Ok(new) = Layout::from_size_align(size, layout.align()) else {
                    return ptr::null_mut();
                };
                // SAFETY: `GlobalAlloc` resizes only the caller's own block, whose old pointer a success ends.
                or_null(unsafe { $heap.realloc_in($banks, block.addr(), layout.size(), new, false) })
            }
        }

        #[cfg(any(
            core_allocator,
            feature = "allocator-api2-0_2",
            feature = "allocator-api2-0_3",
            feature = "allocator-api2-0_4"
        ))]
        const _: () = {
            // SAFETY: blocks lie in banks, which outlive the heap and do not move with it, and any
            // copy of a handle reaches the same heap.
            unsafe impl crate::allocator_api::Blocks for $type {
                #[inline]
                fn alloc_block(&$this, layout: Layout, zeroed: bool) -> Option<NonNull<[u8]>> {
                    if zeroed {
                        $heap.alloc_zeroed_in($banks, layout)
                    } else {
                        $heap.alloc_in($banks, layout)
                    }
                }

                #[inline]
                unsafe fn free_block(&$this, block: NonNull<u8>, layout: Layout) {
                    // SAFETY: the block is this heap's and is given up; a free goes by its address.
                    unsafe { $heap.free_at(block.addr().get(), layout.size()) }
                }

                #[inline]
                unsafe fn realloc_block(
                    &$this,
                    block: NonNull<u8>,
                    old: Layout,
                    new: Layout,
                ) -> Option<NonNull<[u8]>> {
                    // SAFETY: the block is this heap's with that size, and is used only through the result.
                    unsafe { $heap.realloc_in($banks, block.addr().get(), old.size(), new, true) }
                }
            }

            crate::allocator_api::impl_allocator!([] $type);
        };
    };
}

allocator!(Heap, |self| self, Plain, free_inline);
allocator!(Demand<'_>, |self| self.heap, self.wanted, free_at);
