//! Finds the slab around any address, without a lock.
//!
//! ```text
//! address ─► window ─► leaf ─► header
//!            a word for each leaf: its address, and in the low bits how many slabs use it
//!                      a word for each grain
//! ```
//!
//! A leaf exists only while a slab lies under it. A *window* reaches twice the size of RAM to each side of the
//! first slab that needed it, so there is just one unless RAM is far apart or much is added later. Windows
//! stay until there is no leaf at all. So nothing that the lookup of a live block reads can go away.

use core::ptr::{self, NonNull};

use super::Slab;
use super::header::Header;
use crate::frames::{Effort, PageSource};
use crate::platform::Platform;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicPtr, Lock};

/// The bytes that one entry stands for: a frame, or several if they are tiny. Every slab starts at a multiple
/// of it, and one of several blocks also ends at one.
pub(crate) const fn grain<P: Platform>() -> usize {
    if P::FRAME_SIZE < 256 { 256 } else { P::FRAME_SIZE }
}

/// The frames of the fewest grains that hold `bytes`.
pub(crate) const fn whole_grains<P: Platform>(bytes: usize) -> usize {
    bytes.div_ceil(grain::<P>()) * (grain::<P>() / P::FRAME_SIZE)
}

type Entry = AtomicPtr<Header>;

/// Its words follow it.
#[repr(C)]
struct Window {
    /// The number of its first leaf, and how many it has words for.
    first: usize,
    len: usize,
    /// A later window. Where two overlap, the earlier one counts.
    next: AtomicPtr<Window>,
    frames: usize,
}

struct Stock {
    /// Linked leaves.
    leaves: usize,
    /// A leaf that has just become unused, kept so that a lone slab that comes and goes does not cost one each time.
    spare: Option<NonNull<Entry>>,
    /// The frames of windows and leaves, the spare included.
    frames: usize,
    /// The last address under each leaf that never goes once it exists, or 0. With any, the windows stay too.
    lasting: [usize; 2],
}

// SAFETY: the spare is plain memory that the stock owns.
unsafe impl Send for Stock {}

/// All its bytes are zero at first. Every lookup reads `first`, so the lock is on another cache line.
#[repr(C)]
pub(super) struct Table<P> {
    first: AtomicPtr<Window>,
    _apart: [usize; if cfg!(target_pointer_width = "64") { 7 } else { 0 }],
    /// Whoever changes a window's words or links holds this.
    stock: Lock<Stock, P>,
}

impl<P: Platform> Table<P> {
    /// The bytes of a leaf, and its alignment. It has more bytes than entries, so its count fits below that.
    const LEAF: usize = grain::<P>();
    const LEAF_FRAMES: usize = Self::LEAF / P::FRAME_SIZE;
    const ENTRIES: usize = Self::LEAF / size_of::<Entry>();
    /// The bytes of addresses under a leaf.
    pub(super) const REACH: usize = Self::ENTRIES * grain::<P>();

    /// The word for the leaf around `address`, if a window has one.
    #[inline]
    fn word(&self, address: usize) -> Option<&AtomicPtr<Entry>> {
        // Each load pairs with the store in `enter`.
        let mut window = NonNull::new(self.first.load(Acquire))?;
        loop {
            // SAFETY: a linked window stays while any block is live, and has `len` words.
            unsafe {
                let index = (address / Self::REACH).wrapping_sub(window.as_ref().first);
                if index < window.as_ref().len {
                    return Some(window.add(1).cast().add(index).as_ref());
                }
                crate::base::hint::cold_path();
                window = NonNull::new(window.as_ref().next.load(Acquire))?;
            }
        }
    }

    #[inline]
    fn entry(&self, address: usize) -> Option<&Entry> {
        let leaf = self.word(address)?.load(Acquire).map_addr(|it| it & !(Self::LEAF - 1));
        // SAFETY: a linked leaf has an entry for each grain under it.
        Some(unsafe { NonNull::new(leaf)?.add(address / grain::<P>() % Self::ENTRIES).as_ref() })
    }

    /// # Safety
    /// No other CPU releases the last slab under the leaf of `address` meanwhile, nor the slab at `address`
    /// while the result is used. None can if a block is live there.
    #[inline]
    pub(super) unsafe fn get(&self, address: usize) -> Option<Slab> {
        // Whatever passed the block to this CPU also ordered the entry.
        NonNull::new(self.entry(address)?.load(Relaxed)).map(Slab)
    }

    /// Points the entries of so many grains at a slab, or with `None` clears them. Returns how many it has set,
    /// which is all of them unless there is no frame for a leaf.
    ///
    /// # Safety
    /// The frames are the caller's. Those that are cleared were set by one call.
    pub(super) unsafe fn set(
        &self,
        pages: PageSource<'_, P>,
        (start, grains): (usize, usize),
        slab: Option<(Slab, Effort)>,
    ) -> usize {
        let (header, mut done) = (slab.map_or(ptr::null_mut(), |it| it.0.0.as_ptr()), 0);
        while done < grains {
            let address = start + done * grain::<P>();
            if slab.is_some_and(|(_, effort)| !self.enter(pages, address, effort)) {
                break;
            }
            let count = (Self::ENTRIES - address / grain::<P>() % Self::ENTRIES).min(grains - done);
            for index in 0..count {
                self.entry(address + index * grain::<P>()).inspect(|it| it.store(header, Relaxed));
            }
            if slab.is_none() {
                self.leave(pages, address);
            }
            done += count;
        }
        done
    }

    /// Counts one more user of the leaf around `address`, and makes that leaf and its window if need be. No lock
    /// is held while frames are taken, so another CPU may have been quicker; what is then left over goes back.
    pub(super) fn enter(&self, pages: PageSource<'_, P>, address: usize, effort: Effort) -> bool {
        let (mut leaf, mut window) = (None::<NonNull<Entry>>, None::<NonNull<Window>>);
        let is_entered = loop {
            let is_done = self.stock.with(|stock| {
                let in_use = self.word(address).and_then(|it| NonNull::new(it.load(Relaxed)));
                if in_use.is_none() && leaf.is_none() {
                    leaf = Some(stock.spare.take()?);
                    stock.frames -= Self::LEAF_FRAMES;
                }
                if self.word(address).is_none() {
                    let (window, mut link) = (window.take()?, &self.first);
                    // SAFETY: the lock keeps linked windows, and the new one is written.
                    unsafe {
                        while let Some(earlier) = link.load(Relaxed).as_ref() {
                            link = &earlier.next;
                        }
                        stock.frames += window.as_ref().frames;
                    }
                    link.store(window.as_ptr(), Release);
                }
                if in_use.is_none() {
                    (stock.leaves, stock.frames) =
                        (stock.leaves + 1, stock.frames + Self::LEAF_FRAMES);
                }
                let lasts =
                    in_use.is_none() && stock.lasting.contains(&(address | (Self::REACH - 1)));
                let users = 1 + usize::from(lasts);
                let counted = in_use.or_else(|| leaf.take())?.as_ptr().wrapping_byte_add(users);
                self.word(address).map(|word| word.store(counted, Release))
            });
            if is_done.is_some() {
                break true;
            } else if leaf.is_none() {
                leaf =
                    pages.alloc_run(Self::LEAF_FRAMES, Self::LEAF, true, effort).map(NonNull::cast);
            } else {
                window =
                    Self::new_window(pages, address, effort, self.first.load(Relaxed).is_null());
                if window.is_none() {
                    break false;
                }
            }
            if leaf.is_none() {
                break false;
            }
        };
        // SAFETY: neither was linked.
        unsafe { Self::free(pages, leaf, window) };
        is_entered
    }

    /// From now on, a leaf that is made for one of these addresses stays.
    pub(super) fn keep_leaves_of(&self, addresses: [usize; 2]) {
        self.stock.with(|stock| stock.lasting = addresses.map(|it| it | (Self::REACH - 1)));
    }

    /// A later window stays for good under a heap, so it goes where it splits no free range. That takes a search.
    #[cold]
    fn new_window(
        pages: PageSource<'_, P>,
        address: usize,
        effort: Effort,
        is_first: bool,
    ) -> Option<NonNull<Window>> {
        const WORD: usize = size_of::<usize>();
        let leaves = (pages.total() / (Self::REACH / P::FRAME_SIZE) as u64) as usize + 1;
        let mut frames = (size_of::<Window>() + 4 * leaves * WORD).div_ceil(P::FRAME_SIZE);
        let effort = match effort {
            _ if is_first => effort,
            Effort::AtHand => return None,
            _ => Effort::Permanent,
        };
        let window = loop {
            match pages.alloc_run(frames, 1, true, effort) {
                Some(start) => break start.cast(),
                None if frames == 1 => return None,
                None => frames = frames.div_ceil(4),
            }
        };
        let len = (frames * P::FRAME_SIZE - size_of::<Window>()) / WORD;
        let first = (address / Self::REACH).saturating_sub(len / 2);
        // SAFETY: the frames are new, and their words are zero.
        unsafe {
            window.write(Window { first, len, next: AtomicPtr::new(ptr::null_mut()), frames })
        };
        Some(window)
    }

    /// Counts one user less. A leaf that has none becomes the spare.
    fn leave(&self, pages: PageSource<'_, P>, address: usize) {
        let unwanted = self.stock.with(|stock| {
            let word = self.word(address)?;
            let leaf = word.load(Relaxed).wrapping_byte_sub(1);
            let is_unused = leaf.addr().is_multiple_of(Self::LEAF);
            word.store(if is_unused { ptr::null_mut() } else { leaf }, Release);
            is_unused.then_some(())?;
            stock.leaves -= 1;
            core::mem::replace(&mut stock.spare, NonNull::new(leaf))
                .inspect(|_| stock.frames -= Self::LEAF_FRAMES)
        });
        // SAFETY: it was the spare, which is not linked.
        unsafe { Self::free(pages, unwanted, None) };
    }

    /// Gives back the spare leaf, and the windows if there is no leaf.
    pub(super) fn shrink(&self, pages: PageSource<'_, P>) {
        let (spare, windows) = self.stock.with(|stock| {
            let spare = stock.spare.take().inspect(|_| stock.frames -= Self::LEAF_FRAMES);
            let are_unused = stock.leaves == 0 && stock.lasting == [0; 2];
            let windows = NonNull::new(self.first.load(Relaxed)).filter(|_| are_unused);
            if windows.is_some() {
                self.first.store(ptr::null_mut(), Relaxed);
                stock.frames = 0;
            }
            (spare, windows)
        });
        // SAFETY: none is linked now, and no block is live under the windows.
        unsafe { Self::free(pages, spare, windows) };
    }

    /// # Safety
    /// Nothing uses the leaf, the window or those after it.
    #[inline(never)]
    unsafe fn free(
        pages: PageSource<'_, P>,
        leaf: Option<NonNull<Entry>>,
        mut windows: Option<NonNull<Window>>,
    ) {
        // SAFETY: each is a run of that length, and a window is read before it is freed.
        unsafe {
            leaf.inspect(|it| _ = pages.free_run(it.addr().get(), Self::LEAF_FRAMES));
            while let Some(window) = windows {
                windows = NonNull::new(window.as_ref().next.load(Relaxed));
                _ = pages.free_run(window.addr().get(), window.as_ref().frames);
            }
        }
    }

    pub(super) fn frames(&self) -> usize {
        self.stock.with(|stock| stock.frames)
    }
}
