//! A frame's descriptor: one atomic word that says who holds the run that starts at that frame.
//!
//! ```text
//!  31  30                  9 8       5 4    3 2     0
//! | 0 | other holders       | purpose | form | state |   a run's record
//! | 0 | length              | 0                      |   the second frame of a short run
//! | 1 | tag                                          |   a frame of a slab or a span
//! ```
//!
//! The *form* says where the run's length is: it is one frame, or the next descriptor has it, or the
//! block's [`Head`](super::section::Head) does. A frame that is free, cached or inside a run has the state
//! `None`, and that is how a bad free is seen. Since state and count share a word, one compare-and-swap
//! both checks and changes them, and no lock is needed.
#![forbid(unsafe_code)]

use crate::MisuseKind;
use crate::base::hint::step;
use crate::platform::Platform;
use crate::sync::{AtomicU32, Ordering, compare_and_swap};

/// How long an allocation is expected to stay. Like lifetimes are kept in the same blocks, so that
/// one lasting frame does not spoil a huge page that could otherwise be won back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum Lifetime {
    /// Stays until it is freed: page tables, stacks, the heap.
    #[default]
    Unmovable,
    /// Can be given up under pressure.
    Reclaimable,
    /// Can be copied elsewhere: user pages. See [`Frames::compact`](crate::Frames::compact).
    Movable,
}

impl Lifetime {
    pub(crate) const ALL: [Self; 3] = [Self::Unmovable, Self::Reclaimable, Self::Movable];
}

/// What frames are used for, so that [`Frames::purposes`](crate::Frames::purposes) can count them.
/// Making one takes constant time, in any context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
pub struct Purpose(u8);

impl Purpose {
    /// Page tables.
    pub const PAGE_TABLES: Self = Self(1);
    /// Kernel stacks.
    pub const STACKS: Self = Self(2);
    /// Pages of user programs.
    pub const USER: Self = Self(3);
    /// The code 0 means that no purpose was given.
    pub(crate) const CODES: usize = 16;
    const FIRST_OWN: u8 = 4;

    /// One of twelve purposes that mean whatever the kernel likes; `None` from 12 on.
    #[must_use]
    pub const fn own(index: u8) -> Option<Self> {
        if index < Self::CODES as u8 - Self::FIRST_OWN {
            Some(Self(Self::FIRST_OWN + index))
        } else {
            None
        }
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> + Clone {
        (1..Self::CODES as u8).map(Self)
    }

    pub(crate) const fn code(self) -> usize {
        self.0 as usize
    }
}

impl core::fmt::Display for Purpose {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match *self {
            Self::PAGE_TABLES => f.write_str("page tables"),
            Self::STACKS => f.write_str("stacks"),
            Self::USER => f.write_str("user pages"),
            Self(code) => write!(f, "own purpose {}", code - Self::FIRST_OWN),
        }
    }
}

/// Who holds a run. The states from `None` on apply to one frame only, and are stored with form 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// The kernel holds it, with that lifetime, and it stays where it is.
    Unmovable,
    Reclaimable,
    Pinned,
    /// The kernel holds one frame, which compaction may move while it is not shared.
    Movable,
    /// It is one block of the heap.
    Heap,
    /// It is a page of a huge-page reserve.
    Reserve,
    /// It holds metadata, or lies at the null pointer.
    Withheld,
    /// No run starts here.
    None = 8,
    /// The frame is not RAM, or is not reclaimed yet.
    Absent,
    /// The source of a move, and the same after it was freed during the move.
    Leaving,
    LeavingFreed,
    /// The destination of a move, likewise.
    Arriving,
    ArrivingFreed,
}

impl State {
    /// The state of a run that the kernel holds, and that never moves.
    #[inline(always)]
    pub(crate) const fn fixed(lifetime: Lifetime) -> Self {
        match lifetime {
            Lifetime::Unmovable => Self::Unmovable,
            Lifetime::Reclaimable => Self::Reclaimable,
            Lifetime::Movable => Self::Pinned,
        }
    }

    #[inline(always)]
    pub(crate) const fn lifetime(self) -> Lifetime {
        match self {
            Self::Reclaimable => Lifetime::Reclaimable,
            Self::Pinned | Self::Movable => Lifetime::Movable,
            _ => Lifetime::Unmovable,
        }
    }

    /// `Ok` if `client` may free a run in this state. Otherwise, what such a free would be.
    #[inline]
    pub(crate) fn admits(self, client: Client) -> Result<(), MisuseKind> {
        let holder = match self {
            Self::None | Self::LeavingFreed | Self::ArrivingFreed | Self::Reserve => {
                return Err(MisuseKind::Double);
            }
            Self::Absent | Self::Withheld => return Err(MisuseKind::Foreign),
            Self::Heap => Client::Heap,
            _ => Client::Kernel,
        };
        if holder == client { Ok(()) } else { Err(MisuseKind::Foreign) }
    }
}

/// The two kinds of caller, neither of which may free the other's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    Kernel,
    Heap,
}

/// Where a run's length is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Single = 1,
    InNext,
    InHead,
}

/// The value of a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record(u32);

impl Record {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const MOST_HOLDERS: u32 = (1 << 22) - 1;
    const FORM: u32 = 3 << 3;
    const STATE_AND_FORM: u32 = 31;
    const PURPOSE: u32 = 15 << 5;
    const ONE_HOLDER: u32 = 1 << 9;
    const TAGGED: u32 = 1 << 31;

    /// One frame with one holder.
    #[inline(always)]
    pub(crate) const fn single(state: State) -> Self {
        let code = state as u32;
        Self(if code < State::None as u32 { code | (Form::Single as u32) << 3 } else { code & 7 })
    }

    /// The same holder's record for a run of two or more frames that lies within one block.
    #[inline(always)]
    pub(crate) const fn for_short_run(self) -> Self {
        self.with_form(Form::InNext)
    }

    /// The same holder's record for a run that does not lie within one block, or fills it.
    #[inline(always)]
    pub(crate) const fn for_long_run(self) -> Self {
        self.with_form(Form::InHead)
    }

    /// The same holder's record for one frame.
    pub(crate) const fn for_one_frame(self) -> Self {
        self.with_form(Form::Single)
    }

    #[inline(always)]
    const fn with_form(self, form: Form) -> Self {
        if self.0 & Self::FORM == 0 {
            self
        } else {
            Self(self.0 & !Self::FORM | (form as u32) << 3)
        }
    }

    /// Keeps the purpose and the holders. It is for a single frame.
    #[inline(always)]
    pub(crate) const fn with_state(self, state: State) -> Self {
        Self(self.0 & !Self::STATE_AND_FORM | Self::single(state).0)
    }

    #[inline(always)]
    pub(crate) const fn with_purpose(self, purpose: Option<Purpose>) -> Self {
        let code = if let Some(purpose) = purpose { purpose.0 as u32 } else { 0 };
        Self(self.0 & !Self::PURPOSE | code << 5)
    }

    /// Whether the two are the same but for their purposes.
    #[inline(always)]
    pub(crate) const fn is(self, other: Self) -> bool {
        self.0 & !Self::PURPOSE == other.0
    }

    /// Whether it is one frame of the kernel's that is not being moved, with any number of holders.
    #[inline(always)]
    pub(crate) const fn is_kernel_single(self) -> bool {
        // The four states that the kernel holds differ only in their low two bits.
        self.0 & (Self::TAGGED | Self::STATE_AND_FORM & !3) == Self::single(State::Unmovable).0
    }

    #[inline]
    pub(crate) const fn state(self) -> State {
        use State::*;
        const STATES: [State; 16] = [
            Unmovable,
            Reclaimable,
            Pinned,
            Movable,
            Heap,
            Reserve,
            Withheld,
            Withheld,
            None,
            Absent,
            Leaving,
            LeavingFreed,
            Arriving,
            ArrivingFreed,
            Absent,
            Absent,
        ];
        let code = self.0 & 7 | if self.0 & Self::FORM == 0 { 8 } else { 0 };
        if self.0 & Self::TAGGED != 0 { None } else { STATES[code as usize] }
    }

    #[inline(always)]
    pub(super) const fn form(self) -> Form {
        match self.0 >> 3 & 3 {
            2 => Form::InNext,
            3 => Form::InHead,
            _ => Form::Single,
        }
    }

    /// The code of its purpose.
    pub(crate) const fn purpose(self) -> usize {
        ((self.0 & Self::PURPOSE) >> 5) as usize
    }

    #[inline(always)]
    pub(crate) const fn holders(self) -> u32 {
        self.0 / Self::ONE_HOLDER + 1
    }

    #[inline(always)]
    pub(crate) const fn with_another_holder(self) -> Self {
        debug_assert!(self.holders() < Self::MOST_HOLDERS);
        Self(self.0 + Self::ONE_HOLDER)
    }

    #[inline(always)]
    pub(crate) const fn with_a_holder_less(self) -> Self {
        debug_assert!(self.holders() > 1);
        Self(self.0 - Self::ONE_HOLDER)
    }

    /// What the second frame of a short run holds. Its state is `None`, so it can stay after the free.
    #[inline(always)]
    pub(crate) const fn length(frames: u64) -> Self {
        Self(frames as u32 * Self::ONE_HOLDER)
    }

    #[inline(always)]
    pub(super) const fn as_length(self) -> u64 {
        (self.0 / Self::ONE_HOLDER) as u64
    }

    #[inline(always)]
    pub(crate) const fn tagged(tag: Tag) -> Self {
        Self(tag.0 | Self::TAGGED)
    }

    #[inline(always)]
    pub(crate) const fn tag(self) -> Option<Tag> {
        if self.0 & Self::TAGGED == 0 { None } else { Some(Tag(self.0 ^ Self::TAGGED)) }
    }
}

/// 31 bits that a slab or a span keeps in each of its frames' descriptors, to be found by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag(u32);

impl Tag {
    #[inline(always)]
    pub(crate) const fn new(bits: u32) -> Self {
        debug_assert!(bits < Record::TAGGED);
        Self(bits)
    }

    #[inline(always)]
    pub(crate) const fn get(self) -> u32 {
        self.0
    }
}

/// The word itself. Its orderings are those of `Arc`: what one holder wrote to a frame before it let go
/// is seen by whoever later finds itself the only holder, and so by the frame's next owner.
#[repr(transparent)]
pub(crate) struct Descriptor(AtomicU32);

impl Descriptor {
    pub(super) const fn new(record: Record) -> Self {
        Self(AtomicU32::new(record.0))
    }

    /// An acquire, which pairs with the releases in `replace` and `publish`.
    #[inline(always)]
    pub(crate) fn get(&self) -> Record {
        step();
        Record(self.0.load(Ordering::Acquire))
    }

    /// For a caller that has the frame to itself.
    #[inline(always)]
    pub(crate) fn set(&self, record: Record) {
        self.0.store(record.0, Ordering::Relaxed);
    }

    /// As `set`, and whoever reads the record also sees what the caller wrote before.
    #[inline(always)]
    pub(crate) fn publish(&self, record: Record) {
        self.0.store(record.0, Ordering::Release);
    }

    /// Changes a record that others may be changing too, or returns the one that it found instead.
    #[inline(always)]
    pub(crate) fn replace<P: Platform>(&self, old: Record, new: Record) -> Result<(), Record> {
        compare_and_swap::<P, _>(&self.0, old.0, new.0, Ordering::AcqRel).map_err(Record)
    }

    /// As `replace`, to add a holder. That orders nothing, since the caller holds the run already.
    #[inline(always)]
    pub(crate) fn add_holder<P: Platform>(&self, old: Record) -> Result<(), Record> {
        let new = old.with_another_holder();
        compare_and_swap::<P, _>(&self.0, old.0, new.0, Ordering::Relaxed).map_err(Record)
    }
}
