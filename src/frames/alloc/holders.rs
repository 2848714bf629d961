//! Who holds a run: the check of a free, reference counts, and the diagnosis of a bad free (invariant 5).
//!
//! Each change is one compare-and-swap, on the run's descriptor or on the word that it sends to.

use core::fmt;

use super::allocator::Allocator;
use super::zones::Zones;
use crate::base::extent::{Extent, Frame};
use crate::frames::meta::{
    BLOCK, BlockRef, Client, Descriptor, Head, Holder, Kind, Owner, ZoneKey,
};
use crate::platform::Platform;
use crate::sync::Smp;
use crate::{Misuse, MisuseKind, PhysAddr};

/// Why a run could not be shared, split or given an owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum HoldError {
    /// No such run is held. This is also counted and passed to the misuse hook.
    Misuse(Misuse),
    /// Compaction is moving the frame. Try again when its callback has returned.
    Moving,
    /// The run has other holders.
    Shared,
    /// The run has 4,194,303 holders, which is the most.
    TooManyHolders,
    /// The split would leave one part empty.
    EmptyPart,
    /// A count of over 16 holders needs a table for the run's block. Those in the metadata are all in use, and no
    /// mapped frame is free.
    NoMemory,
}

impl fmt::Display for HoldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Misuse(misuse) => return misuse.fmt(f),
            Self::Moving => "the frame is being moved: try again",
            Self::Shared => "the run has other holders",
            Self::TooManyHolders => "the run has as many holders as can be counted",
            Self::EmptyPart => "a split must leave a frame on each side",
            Self::NoMemory => "there is no memory to count so many holders in",
        })
    }
}

impl core::error::Error for HoldError {}

/// The error says what a free would be.
pub(crate) type Checked<T> = Result<T, MisuseKind>;

/// A run that somebody holds.
#[derive(Clone, Copy)]
pub(crate) struct Held {
    pub(crate) block: BlockRef,
    pub(crate) start: Frame,
    pub(crate) head: Head,
}

impl Held {
    #[inline]
    pub(crate) fn extent(&self) -> Extent {
        Extent::at(self.start, self.head.frames)
    }

    /// # Safety
    ///
    /// The caller holds the run, or has held its zone's lock since it was found.
    #[inline]
    pub(crate) unsafe fn holder(&self) -> Holder {
        // SAFETY: either keeps a wide descriptor so.
        unsafe { self.block.word(self.start.offset(), self.head.descriptor) }
            .map_or(self.head.holder, |it| it.get())
    }

    /// Replaces the holder `old`, unless it has changed. `None` if the new one needs a side table.
    ///
    /// # Safety
    ///
    /// As for `holder`.
    #[inline]
    pub(crate) unsafe fn replace<P: Platform>(&self, old: Holder, new: Holder) -> Option<bool> {
        let (offset, descriptor) = (self.start.offset(), self.head.descriptor);
        // SAFETY: holding the run, or its zone's lock, keeps a wide descriptor wide.
        if let Some(word) = unsafe { self.block.word(offset, descriptor) } {
            return Some(Smp::atomically::<P, _>(|smp| word.replace(old, new, smp)));
        }
        let new = Some(Descriptor::of(new, self.head.frames > 1)).filter(|it| !it.is_wide())?;
        Some(self.block.replace::<P>(offset, descriptor, new))
    }
}

impl<P: Platform> Zones<P> {
    /// The run that starts at `start`, if one does.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn held_at(&self, start: Frame) -> Option<Held> {
        let block = self.table.record(start)?;
        Some(Held { block, start, head: block.head(start.offset())? })
    }

    /// Every run that is held, in the order of their addresses. Takes no lock.
    pub(crate) fn all_held(&self) -> impl Iterator<Item = Held> {
        self.pieces(Extent::ALL, BLOCK).flat_map(|(_, piece)| {
            let is_split = self.table.kind(piece.start) == Kind::SPLIT;
            let starts = if is_split { piece } else { Extent::at(piece.start, 1) };
            starts.frames().filter_map(|frame| self.held_at(frame))
        })
    }

    /// The run that `client` holds at `start`, which has the length `frames` if that is given. Otherwise,
    /// what a free of it would be.
    #[cfg_attr(all(target_pointer_width = "64", not(debug_assertions)), inline(always))]
    pub(crate) fn find(
        &self,
        start: PhysAddr,
        frames: Option<usize>,
        client: Client,
    ) -> Checked<Held> {
        let held = self.held_at(Self::SHIFT.exact(start));
        match held.filter(|it| it.head.holder.owner().admits(client).is_ok()) {
            Some(held) if frames.is_none_or(|frames| frames == held.head.frames) => Ok(held),
            Some(_) => Err(MisuseKind::WrongSize),
            None => Err(self.diagnose(Self::SHIFT.floor(start), client)),
        }
    }

    /// The holder of what starts at a frame, for a caller that need not hold it.
    pub(crate) fn holder_of(&self, held: Held) -> Option<Holder> {
        if !held.head.descriptor.is_wide() {
            return Some(held.head.holder);
        }
        self.with_pool(self.zone_of(held.block.key), |_| {
            // SAFETY: it is found again under the lock.
            Some(unsafe { self.held_at(held.start)?.holder() })
        })
    }

    /// Says what is wrong with freeing an address in `frame`. It looks back for a run that covers the frame, one block
    /// at a time.
    #[cold]
    #[inline(never)]
    fn diagnose(&self, frame: Frame, client: Client) -> MisuseKind {
        let mut last = frame;
        if self.table.key_at(frame).0 == ZoneKey::NONE {
            return MisuseKind::Foreign;
        }
        loop {
            let (kind, first) = (self.table.kind(last), last.block().start);
            let starts = Extent::new(first, if kind == Kind::SPLIT { last } else { first } + 1);
            let found = self.table.record(last).and_then(|it| {
                starts.frames().rev().find_map(|at| Some((at, it.head(at.offset())?)))
            });
            let start = match found {
                Some((start, head)) if last - start >= head.frames => return MisuseKind::Double,
                Some((start, head)) if head.holder.owner() == Owner::Continued => start,
                Some((start, head)) if frame - start < head.frames => {
                    let refusal = head.holder.owner().admits(client).err();
                    return refusal.unwrap_or(MisuseKind::Interior);
                }
                None if kind.held_as().is_some() => first,
                _ => return MisuseKind::Double,
            };
            let Some(before) = start.0.checked_sub(1) else { return MisuseKind::Double };
            last = Frame(before);
        }
    }
}

impl<P: Platform> Allocator<P> {
    /// Changes the holder of the kernel's run at `start`. Returns the run, and the holder before.
    /// `widen` is a pointer so that a program which shares nothing need not link it.
    ///
    /// # Safety
    ///
    /// If there is such a run, the caller has a reference to it.
    #[inline(never)]
    pub(crate) unsafe fn change(
        &self,
        start: PhysAddr,
        frames: Option<usize>,
        change: &dyn Fn(Holder) -> Result<Holder, HoldError>,
        widen: fn(&Self, Held, Holder) -> Result<bool, HoldError>,
    ) -> Result<(Held, Holder), HoldError> {
        let misuse = |kind: MisuseKind| HoldError::Misuse(kind.at(start.get()));
        loop {
            let held = self.zones().find(start, frames, Client::Kernel).map_err(misuse)?;
            // SAFETY: the caller holds the run.
            let old = unsafe { held.holder() };
            old.owner().admits(Client::Kernel).map_err(misuse)?;
            let new = change(old)?;
            // SAFETY: the caller's reference still keeps the run held.
            if unsafe { held.replace::<P>(old, new) }.map_or_else(|| widen(self, held, new), Ok)? {
                return Ok((held, old));
            }
        }
    }

    /// Gives up one reference to a run that others may change meanwhile, and says whether the caller must free the run.
    ///
    /// # Safety
    ///
    /// If the kernel holds such a run, the caller has a reference to it, and has finished with it.
    #[inline(never)]
    pub(super) unsafe fn release_shared(&self, start: PhysAddr, frames: usize) -> Checked<bool> {
        let less = |old: Holder| match old.references() {
            1 => Ok(Holder::of(Owner::Kept)),
            more => Ok(old.with_references(more - 1)),
        };
        // SAFETY: the caller has that reference.
        match unsafe { self.change(start, Some(frames), &less, |_, _, _| Ok(false)) } {
            // Compaction frees a frame that it is moving, when its callback has returned.
            Ok((_, old)) if old.references() > 1 || old.owner() == Owner::Moving => Ok(false),
            Ok((held, _)) => {
                self.narrow(held, Holder::of(Owner::Kept));
                Ok(true)
            }
            Err(HoldError::Misuse(misuse)) => Err(misuse.kind),
            Err(_) => unreachable!("a smaller count needs no more room"),
        }
    }
}
