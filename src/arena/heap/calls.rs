//! Allocating, freeing and resizing over the banks of a [`Heap`].
//!
//! A plain call first tries the sole bank, if the heap has one. Whatever that does not settle, the general
//! path tries again, and it alone counts and reports failures.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use critical_section::CriticalSection;

use super::{HAS_FAST_PATHS, HAS_HOLE, Heap, call_hook};
use crate::arena::blocks::Growth;
use crate::arena::control::Range;
use crate::arena::demand::{Plain, Selector, or_null};
use crate::arena::place::{GRANULE, Place};
use crate::arena::range::{Keeper, Unchanged, count};
use crate::arena::{OutOfMemory, words};
#[cfg(feature = "debug")]
use crate::debug::Engine;
use crate::{Misuse, MisuseKind, ResizeError};

/// A size of 0 stays 0, which the steps refuse. The call then takes the general path.
#[inline(always)]
const fn to_granules(size: usize) -> usize {
    (size + GRANULE - 1) & !(GRANULE - 1)
}

/// As `critical_section::with`, which a build for size leaves as a call with its arguments in memory.
#[inline(always)]
fn in_section<R>(step: impl FnOnce(CriticalSection<'_>) -> R) -> R {
    // SAFETY: the section is left once, with its own state, and no step of a heap unwinds.
    unsafe {
        let earlier = critical_section::acquire();
        let result = step(CriticalSection::new());
        critical_section::release(earlier);
        result
    }
}

impl Heap {
    #[inline(always)]
    pub(super) fn find(&self, address: usize) -> Option<(Range, Place)> {
        self.ranges().find_map(|range| Some((range, range.place_of(address)?)))
    }

    #[inline(always)]
    fn find_or_report(&self, address: usize) -> Option<(Range, Place)> {
        let found = self.find(address);
        if found.is_none() {
            self.report(MisuseKind::Foreign, address);
        }
        found
    }

    /// Serves a plain request.
    #[inline(always)]
    pub(in crate::arena) fn alloc_plain(&self, layout: Layout) -> *mut u8 {
        if layout.align() <= GRANULE && HAS_FAST_PATHS {
            // SAFETY: this is inside a critical section, and the sole bank rounds to granules.
            let block = in_section(
                #[inline(always)]
                |section| unsafe {
                    let (range, size) = (self.sole()?, to_granules(layout.size()));
                    let start = if HAS_HOLE {
                        self.hole.borrow(section).take(range, size)
                    } else {
                        range.take(size)
                    };
                    (start != Place::NONE).then(|| range.pointer(start))
                },
            );
            if let Some(block) = block {
                return block.as_ptr();
            }
        }
        or_null(self.alloc_in(Plain, layout))
    }

    #[inline(never)]
    pub(in crate::arena) fn alloc_in(
        &self,
        banks: impl Selector,
        layout: Layout,
    ) -> Option<NonNull<[u8]>> {
        self.ensure_started();
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            return layer.alloc_in(banks, layout, false);
        }
        // A bank that has just been added must not hand out a block without red zones.
        let block = if cfg!(feature = "debug") { None } else { self.try_banks(banks, layout) };
        if block.is_none() {
            self.fail(banks, layout);
        }
        block
    }

    #[inline(always)]
    pub(super) fn try_banks(&self, banks: impl Selector, layout: Layout) -> Option<NonNull<[u8]>> {
        for range in self.ranges() {
            if banks.admits(&range.control().role)
                // SAFETY: the heap keeps its own ranges.
                && let Some(block) = unsafe { range.allocate(self, layout) }
            {
                return Some(block);
            }
        }
        None
    }

    #[cold]
    #[inline(never)]
    pub(super) fn fail(&self, banks: impl Selector, layout: Layout) {
        let hook = self.with_events(|events| {
            count(&events.failures);
            events.on_out_of_memory.get()
        });
        call_hook(hook, OutOfMemory::new(layout, banks.capabilities()));
    }

    #[inline]
    pub(in crate::arena) fn alloc_zeroed_in(
        &self,
        banks: impl Selector,
        layout: Layout,
    ) -> Option<NonNull<[u8]>> {
        // SAFETY: the block was just allocated. It is made of granules, unless a red zone follows it.
        self.alloc_in(banks, layout).inspect(|block| unsafe {
            match cfg!(feature = "debug") {
                true => block.cast::<u8>().write_bytes(0, block.len()),
                false => words::zero(block.cast(), block.len()),
            }
        })
    }

    /// Resizes out of the block's free neighbours if that works, and else moves it to one of `banks`.
    /// Only with `realign` may `new` ask for an alignment that the block lacks.
    ///
    /// # Safety
    ///
    /// As for [`resize_in_place`](Self::resize_in_place).
    #[inline]
    pub(in crate::arena) unsafe fn realloc_in(
        &self,
        banks: impl Selector,
        address: usize,
        size: usize,
        new: Layout,
        realign: bool,
    ) -> Option<NonNull<[u8]>> {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            // SAFETY: a live block there is the caller's, who after a success uses only the result.
            return unsafe { layer.realloc_in(banks, (address, size), new) };
        }
        let aligned = !realign || address & (new.align() - 1) == 0;
        if HAS_HOLE
            && aligned
            && let Some(block) = in_section(
                // SAFETY: this is inside a critical section, and the sole bank rounds to granules.
                #[inline(always)]
                |section| unsafe {
                    let (range, new) = (self.sole()?, to_granules(new.size()));
                    let start = range.place_of(address)?;
                    let is_done =
                        self.hole.borrow(section).stretch(range, start, to_granules(size), new);
                    is_done.then(|| NonNull::slice_from_raw_parts(range.pointer(start), new))
                },
            )
        {
            return Some(block);
        }
        let (range, start) = self.find_or_report(address)?;
        let growth = if banks.admits(&range.control().role) {
            Growth::keeping(new, address)
        } else {
            Growth::InPlace
        };
        // SAFETY: a live block there is the caller's. The resize proves it live before it is read; for one
        // that has to move anyway, it does nothing else. Both blocks are made of granules.
        unsafe {
            let new_size = if aligned { new.size() } else { size };
            match range.resize_block(self, start, size, new_size, growth) {
                Ok(resized) if aligned => return Some(resized),
                Err(Unchanged::Misuse(kind)) => {
                    self.report(kind, address);
                    return None;
                }
                _ => {}
            }
            let moved = match HAS_HOLE && !realign {
                true => {
                    NonNull::slice_from_raw_parts(NonNull::new(banks.alloc(self, new))?, new.size())
                }
                false => self.alloc_in(banks, new)?,
            };
            words::copy(
                range.pointer(start),
                moved.cast(),
                size.min(new.size()).next_multiple_of(4),
            );
            if HAS_HOLE {
                self.free_at(address, size)
            } else {
                self.free_in_any(self, address, size)
            }
            Some(moved)
        }
    }

    /// Resizes a block without moving it. Shrinking always works.
    ///
    /// # Errors
    ///
    /// Too little is free right after the block, or no live block of that size begins there.
    ///
    /// # Safety
    ///
    /// If a live block begins at `block`, it is the caller's, who after a success uses only the
    /// returned pointer.
    #[inline]
    pub unsafe fn resize_in_place(
        &self,
        block: NonNull<u8>,
        layout: Layout,
        new_size: usize,
    ) -> Result<NonNull<[u8]>, ResizeError> {
        let address = block.addr().get();
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            // SAFETY: a live block there is the caller's, who has finished with what is cut off.
            return unsafe { layer.resize_in_place(address, layout.size(), new_size) };
        }
        let refuse = |kind: MisuseKind| {
            let misuse = kind.at(address as u64);
            call_hook(self.note_misuse(), misuse);
            misuse
        };
        let (range, start) = self.find(address).ok_or_else(|| refuse(MisuseKind::Foreign))?;
        // SAFETY: the heap keeps its own ranges, and a live block at `start` is the caller's.
        let resized =
            unsafe { range.resize_block(self, start, layout.size(), new_size, Growth::InPlace) };
        resized.map_err(|unchanged| unchanged.into_error(refuse))
    }

    /// # Safety
    ///
    /// If a live block begins at `address`, it is the caller's and is not used again.
    #[inline(always)]
    pub(in crate::arena) unsafe fn free_inline(&self, address: usize, size: usize) {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            // SAFETY: a live block there is the caller's, and is not used again.
            let freed = unsafe { layer.free(address, Some(size)) };
            return freed.unwrap_or_else(|it| layer.0.tell(it, true));
        }
        // SAFETY: the block is the caller's to give up, and a fast path that fails has changed nothing.
        unsafe {
            if !self.free_quickly(address, Some(to_granules(size))) {
                self.free_in_any(self, address, size);
            }
        }
    }

    /// The fast path of a free. Without a `size`, any will do. `false` means that nothing happened.
    ///
    /// # Safety
    ///
    /// As for [`free_inline`](Self::free_inline).
    #[inline(always)]
    pub(in crate::arena) unsafe fn free_quickly(
        &self,
        address: usize,
        size: Option<usize>,
    ) -> bool {
        // SAFETY: this is inside a critical section, and the sole bank rounds to granules.
        HAS_FAST_PATHS
            && Some(true)
                == in_section(
                    #[inline(always)]
                    |section| unsafe {
                        let range = self.sole()?;
                        let start = range.place_of(address)?;
                        Some(match size {
                            _ if HAS_HOLE => self.hole.borrow(section).give(range, start, size),
                            Some(size) => range.give(start, size),
                            None => range.give(start, range.block_at(start)?.size()),
                        })
                    },
                )
    }

    /// `keeper` is `self`. The parameter makes this generic, for the reason at the top of `heap`.
    #[inline(never)]
    pub(super) unsafe fn free_in_any(&self, keeper: &impl Keeper, address: usize, size: usize) {
        let found = self.find(address).ok_or(MisuseKind::Foreign);
        // SAFETY: the heap keeps its own ranges.
        let freed = found.and_then(|(range, start)| unsafe { range.free(keeper, start, size) });
        if let Err(kind) = freed {
            keeper.report(kind, address);
        }
    }

    /// As [`free_inline`](Self::free_inline), through the one copy of its code, which is in `dealloc`.
    ///
    /// # Safety
    ///
    /// Likewise. `size` is that of a layout.
    #[inline(always)]
    pub(in crate::arena) unsafe fn free_at(&self, address: usize, size: usize) {
        // SAFETY: the block is given up, a layout's size makes a layout, and `dealloc` uses only the address.
        unsafe {
            self.dealloc(
                ptr::without_provenance_mut(address),
                Layout::from_size_align_unchecked(size, 1),
            );
        }
    }

    /// The size of the live block at `address`, for a call that is a misuse if there is none.
    ///
    /// # Safety
    ///
    /// If there is one, it is the caller's.
    #[inline]
    pub(in crate::arena) unsafe fn size_or_report(&self, address: usize) -> Option<usize> {
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            // SAFETY: a block that begins there is the caller's.
            return unsafe { layer.size_of(address) }.map_err(|it| layer.0.tell(it, true)).ok();
        }
        let (range, start) = self.find_or_report(address)?;
        // SAFETY: the heap keeps its own ranges.
        let size = unsafe { range.usable_size(self, start) };
        size.map_err(|kind| {
            range.count_misuse(self);
            self.report(kind, address);
        })
        .ok()
    }

    /// The usable length of a live block, in constant time for each bank. With the `debug` feature it walks the live blocks.
    ///
    /// # Errors
    ///
    /// No live block begins at `block`. This is not counted as a misuse.
    #[inline]
    pub fn usable_size(&self, block: NonNull<u8>) -> Result<usize, Misuse> {
        let address = block.addr().get();
        #[cfg(feature = "debug")]
        if let Some(layer) = self.checked() {
            return layer.look_up(address);
        }
        let found = self.find(address).ok_or(MisuseKind::Foreign);
        // SAFETY: the heap keeps its own ranges.
        let size = found.and_then(|(range, start)| unsafe { range.usable_size(self, start) });
        size.map_err(|kind| kind.at(address as u64))
    }
}
