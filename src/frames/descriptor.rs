//! What is recorded about each block and each frame.
//!
//! ```text
//! per block   Kind       1 B  written at start-up; read without a lock
//!             Block     32 B  written when it heads or ends a run, or is broken; zone lock
//!             FreeMap   64 B  written when it is broken; zone lock
//! per frame   State      1 B  who holds the run that starts here; read without a lock
//!             Word       4 B  that run's length and holders, or the heap's tag
//! ```
//!
//! A block's states and words are first written when it is broken or tagged, and its kind then gains
//! `READY` for good. A block can only merge when nothing in it is held, so its states are then all
//! `NONE` and none of its words is a tag. Hence a reader that has seen `READY` may trust the state
//! or tag that it reads next, whatever break or merge happens in between.
#![forbid(unsafe_code)]

use crate::extent::{Extent, Frame};

/// Frames in a block.
pub(super) const BLOCK: u64 = 512;

impl Frame {
    /// The frame's place in its block.
    #[inline(always)]
    pub(super) const fn offset(self) -> u32 {
        (self.0 % BLOCK) as u32
    }

    /// The whole block around the frame.
    #[inline(always)]
    pub(super) const fn block(self) -> Extent {
        Extent::at(Frame(self.0 & !(BLOCK - 1)), BLOCK)
    }
}

impl Extent {
    /// The extent, cut at every block boundary.
    #[inline]
    pub(super) fn by_block(mut self) -> impl Iterator<Item = Self> {
        core::iter::from_fn(move || {
            let piece = Self::new(self.start, self.end.min(self.start.block().end));
            self.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }

    /// As `by_block`, from the top down.
    pub(super) fn blocks_downward(self) -> impl Iterator<Item = Self> {
        let blocks = (self.start.0 / BLOCK..self.end.0.div_ceil(BLOCK)).rev();
        blocks.map(move |block| Frame(block * BLOCK).block().clip(self)).filter(|it| !it.is_empty())
    }

    /// How many blocks the extent touches.
    pub(super) const fn blocks(self) -> u64 {
        self.end.0.div_ceil(BLOCK) - self.start.0 / BLOCK
    }
}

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
    /// Can be copied elsewhere: user pages. See [`Frames::compact`](super::Frames::compact).
    Movable,
}

impl Lifetime {
    pub(super) const ALL: [Self; 3] = [Self::Unmovable, Self::Reclaimable, Self::Movable];

    #[inline(always)]
    pub(super) const fn from_bits(bits: u8) -> Self {
        match bits & 3 {
            0 => Self::Unmovable,
            1 => Self::Reclaimable,
            _ => Self::Movable,
        }
    }
}

/// A block's place in its zone's tables. Block 0 is a scratch entry that stands for "none".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BlockIndex(pub(super) u32);

impl BlockIndex {
    pub(super) const NONE: Self = Self(0);

    #[inline(always)]
    pub(super) const fn get(self) -> usize {
        self.0 as usize
    }

    #[inline(always)]
    pub(super) const fn plus(self, blocks: u32) -> Self {
        Self(self.0 + blocks)
    }

    #[inline(always)]
    pub(super) const fn minus(self, blocks: u32) -> Self {
        Self(self.0 - blocks)
    }
}

/// What a block is used as, in the low six bits, and two flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind(pub(super) u8);

impl Kind {
    /// Wholly free. The codes up to `OLDEST` are free too, and count how long it has been so.
    pub(super) const FREE: Self = Self(0);
    pub(super) const OLDEST: u8 = 47;
    /// Has a free map.
    pub(super) const BROKEN: Self = Self(48);
    /// Wholly held, and the start of a run; the lifetime is added.
    const HEAD: u8 = 52;
    /// Wholly held, as a later part of a run; the lifetime is added.
    const BODY: u8 = 56;
    /// A hole, or memory not yet reclaimed.
    pub(super) const ABSENT: Self = Self(60);
    /// Given to the purge callback.
    pub(super) const PURGED: Self = Self(61);

    /// Flag of a free block: known to hold only zeroes.
    pub(super) const CLEAN: u8 = 1 << 6;
    /// Flag: the block's states and words have been written.
    pub(super) const READY: u8 = 1 << 7;

    pub(super) const fn head(lifetime: Lifetime) -> Self {
        Self(Self::HEAD + lifetime as u8)
    }

    pub(super) const fn body(lifetime: Lifetime) -> Self {
        Self(Self::BODY + lifetime as u8)
    }

    /// Without the flags.
    #[inline(always)]
    pub(super) const fn code(self) -> u8 {
        self.0 & 63
    }

    #[inline(always)]
    pub(super) const fn is(self, other: Self) -> bool {
        self.code() == other.0
    }

    #[inline(always)]
    pub(super) const fn has(self, flag: u8) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub(super) const fn is_free(self) -> bool {
        self.code() <= Self::OLDEST
    }

    #[inline(always)]
    pub(super) const fn is_head(self) -> bool {
        self.code() & !3 == Self::HEAD
    }

    #[inline(always)]
    pub(super) const fn is_body(self) -> bool {
        self.code() & !3 == Self::BODY
    }

    /// Of a head or a body.
    #[inline(always)]
    pub(super) const fn lifetime(self) -> Lifetime {
        Lifetime::from_bits(self.0)
    }
}

/// A block's descriptor. Any bit pattern is a valid value, so it may stay unwritten until needed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(32))]
pub(super) struct Block {
    pub(super) next: BlockIndex,
    pub(super) previous: BlockIndex,
    /// The index of the block's stretch in its segment.
    pub(super) stretch: u32,
    /// The bin that it is filed in.
    pub(super) bin: u8,
    /// Broken: the bits of the lifetime that it is filed under.
    pub(super) lifetime: u8,
    /// Broken: not zero if all its free frames are known to hold only zeroes.
    pub(super) clean: u8,
    /// Head: the state of the run.
    pub(super) state: u8,
    /// Either end of a free run: its blocks. Otherwise the frames of a long run that starts here;
    /// there is at most one, because it covers the block's last frame.
    pub(super) length: u64,
    /// Broken: frames in the pool.
    pub(super) free: u16,
    /// Broken: one range of free frames that is known without a search.
    pub(super) hole_start: u16,
    pub(super) hole_length: u16,
    /// Broken: no other range of free frames is longer.
    pub(super) others: u16,
}

const _: () = assert!(size_of::<Block>() == 32);

impl Block {
    /// Broken: no range of free frames is longer.
    #[inline(always)]
    pub(super) fn bound(&self) -> u16 {
        self.hole_length.max(self.others)
    }

    /// Head: the holders of the run. A held block is on no doubly linked list.
    #[inline(always)]
    pub(super) fn holders(&mut self) -> &mut u32 {
        &mut self.previous.0
    }
}

/// Who holds the run that starts at a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(pub(super) u8);

impl State {
    /// No run starts here: the frame is free, cached, tagged, or a later part of a run.
    pub(super) const NONE: Self = Self(0);
    /// One frame with one holder, which compaction may move.
    pub(super) const MOVABLE: Self = Self(4);
    /// One frame that is a heap block.
    pub(super) const HEAP_SINGLE: Self = Self(5);
    /// The source of a move, and the same after a free arrived during the callback.
    pub(super) const LEAVING: Self = Self(6);
    pub(super) const LEAVING_FREED: Self = Self(7);
    /// The destination of a move, likewise.
    pub(super) const ARRIVING: Self = Self(8);
    pub(super) const ARRIVING_FREED: Self = Self(9);
    /// Not RAM, or not yet reclaimed.
    pub(super) const ABSENT: Self = Self(10);
    /// From here to `WITHHELD` the frame's word gives length and holders.
    pub(super) const RUN: Self = Self(11);
    /// One frame that becomes `MOVABLE` again when it is down to one holder.
    pub(super) const SHARED_MOVABLE: Self = Self(12);
    pub(super) const HEAP_RUN: Self = Self(13);
    /// A page of a huge-page reserve.
    pub(super) const RESERVE: Self = Self(14);
    /// Metadata, or the frame behind the null pointer.
    pub(super) const WITHHELD: Self = Self(15);

    /// The codes above that are a `RUN` with one holder in an unmovable block, of this many frames
    /// fewer. Its free needs no word and no lock.
    const SHORT: u64 = Self::WITHHELD.0 as u64 - 1;

    #[inline(always)]
    pub(super) const fn short(frames: u64) -> Option<Self> {
        if frames >= 2 && frames <= 255 - Self::SHORT {
            Some(Self((frames + Self::SHORT) as u8))
        } else {
            None
        }
    }

    #[inline(always)]
    pub(super) const fn short_frames(self) -> Option<u64> {
        if self.0 > Self::WITHHELD.0 { Some(self.0 as u64 - Self::SHORT) } else { None }
    }

    /// One frame with one holder, which stays where it is.
    #[inline(always)]
    pub(super) const fn pinned(lifetime: Lifetime) -> Self {
        Self(1 + lifetime as u8)
    }

    #[inline(always)]
    pub(super) const fn has_word(self) -> bool {
        self.0 >= Self::RUN.0
    }

    /// Whether compaction may move the frame, or is moving it.
    #[inline(always)]
    pub(super) const fn is_in_play(self) -> bool {
        matches!(self, Self::MOVABLE | Self::LEAVING | Self::ARRIVING)
    }

    /// The cache that a freed frame in this state goes to, if any.
    #[inline(always)]
    pub(super) const fn cached_as(self) -> Option<Lifetime> {
        match self.0 {
            1 | 5 => Some(Lifetime::Unmovable),
            2 => Some(Lifetime::Reclaimable),
            3 | 4 => Some(Lifetime::Movable),
            _ => None,
        }
    }

    /// `Ok` if `client` may free a run in this state; else what such a free is.
    #[inline(always)]
    pub(super) fn admits(self, client: Client) -> Result<(), crate::MisuseKind> {
        let holder = match self {
            Self::LEAVING_FREED | Self::ARRIVING_FREED | Self::RESERVE => {
                return Err(crate::MisuseKind::Double);
            }
            Self::ABSENT | Self::WITHHELD => return Err(crate::MisuseKind::Foreign),
            Self::HEAP_SINGLE | Self::HEAP_RUN => Client::Heap,
            _ => Client::User,
        };
        if holder == client { Ok(()) } else { Err(crate::MisuseKind::Foreign) }
    }
}

/// The two kinds of caller, neither of which may free the other's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Client {
    User,
    Heap,
}

/// A held run, as the descriptors of its first frame or block record it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Holding {
    pub(super) state: State,
    pub(super) holders: u32,
    pub(super) frames: u64,
}

impl Holding {
    pub(super) const MOST_HOLDERS: u32 = (1 << 22) - 1;

    #[inline(always)]
    pub(super) const fn sole(state: State, frames: u64) -> Self {
        Self { state, holders: 1, frames }
    }

    /// Nine bits of length, zero for a block or more, under 22 bits of holders.
    #[inline(always)]
    pub(super) const fn word(self) -> u32 {
        self.holders << 9 | if self.frames < BLOCK { self.frames as u32 } else { 0 }
    }

    #[inline(always)]
    pub(super) const fn from_word(state: State, word: u32, long: u64) -> Self {
        let short = word as u64 % BLOCK;
        Self { state, holders: word >> 9, frames: if short == 0 { long } else { short } }
    }
}

/// 31 bits that a higher layer keeps in a frame's descriptor, to find its own structures by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag(u32);

impl Tag {
    const MARK: u32 = 1 << 31;

    /// `bits` is below 2^31.
    #[inline(always)]
    pub(crate) const fn new(bits: u32) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub(crate) const fn get(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub(super) const fn word(self) -> u32 {
        self.0 | Self::MARK
    }

    pub(crate) const fn pattern(self) -> TagPattern {
        TagPattern(self.word())
    }

    #[inline(always)]
    pub(super) const fn from_word(word: u32) -> Option<Self> {
        if word & Self::MARK == 0 { None } else { Some(Self(word & !Self::MARK)) }
    }
}

/// Some bits of a tag, in the form that is quickest to compare with a frame's word.
#[derive(Clone, Copy)]
pub(crate) struct TagPattern(u32);

impl TagPattern {
    /// The other bits of the tag in `word`, if there is one and its bits under `mask` are these.
    #[inline(always)]
    pub(super) const fn strip(self, mask: u32, word: u32) -> Option<Tag> {
        let rest = word ^ self.0;
        if rest & (mask | Tag::MARK) == 0 { Some(Tag(rest)) } else { None }
    }
}
