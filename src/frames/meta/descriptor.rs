//! A frame's descriptor: one byte that is both the check of a free and the free map.
//!
//! ```text
//! 00..7f  nothing starts here: a free frame, or the inside of a run, whose next bytes hold its length
//! 8n      one frame that stays put, with n other holders       Bn  the same with one holder, for purpose n
//! 9n      one movable frame, with n other holders              Cn  the same with one holder, for purpose n
//! An      one movable user page, with n other holders
//! En      a run, with n other holders                          Fn  the same with one holder, for purpose n
//! D0..DB  one frame (even) or a run (odd) that is not the kernel's: see `Owner`
//! DC, DD  one frame or a run whose `Holder` is in the block's side table
//! DE      a run that fills or leaves its block. Its `Holder` and its length are in the block's record
//! ```
//!
//! So an allocation never needs a side table. Only a frame with over 16 holders does, or a shared one with a
//! purpose that has no row above.
#![forbid(unsafe_code)]

use super::usage::Purpose;
use crate::MisuseKind;

/// Whose a run is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The kernel's, and it stays where it is.
    Fixed,
    /// One frame of the kernel's, which compaction may move while it is not shared.
    Movable,
    /// A slab, a span or a large block of the heap.
    Heap,
    /// Free, but kept out of the search: on a shelf, in a huge-page reserve, or on its way back.
    Kept,
    /// Metadata, or the frame at the null pointer.
    Withheld,
    /// Part of a run that starts in an earlier block or zone.
    Continued,
    /// The source or the destination of a move.
    Moving,
    /// Not RAM of this zone, or not reclaimed yet.
    Absent,
}

/// The two kinds of caller, neither of which may free the other's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    Kernel,
    Heap,
}

impl Owner {
    const ALL: [Self; 8] = {
        use Owner::*;
        [Fixed, Movable, Heap, Kept, Withheld, Continued, Moving, Absent]
    };

    /// `Ok` if `client` may free a run of this owner. Otherwise, what such a free would be.
    #[inline]
    pub(crate) fn admits(self, client: Client) -> Result<(), MisuseKind> {
        match (self, client) {
            (Self::Fixed | Self::Movable | Self::Moving, Client::Kernel) => Ok(()),
            (Self::Heap, Client::Heap) => Ok(()),
            (Self::Kept, _) => Err(MisuseKind::Double),
            _ => Err(MisuseKind::Foreign),
        }
    }
}

/// All that is recorded of a run but its length: `others << 8 | purpose << 4 | owner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder(pub(super) u32);

impl Holder {
    pub(crate) const MOST: u32 = (1 << 22) - 1;

    /// With one reference and no purpose.
    #[inline]
    pub(crate) const fn of(owner: Owner) -> Self {
        Self(owner as u32)
    }

    #[inline]
    pub(crate) const fn owner(self) -> Owner {
        Owner::ALL[self.0 as usize % 8]
    }

    #[inline]
    pub(crate) const fn with_owner(self, owner: Owner) -> Self {
        Self(self.0 & !7 | owner as u32)
    }

    /// The code of its purpose.
    #[inline]
    pub(crate) const fn purpose(self) -> u8 {
        self.0 as u8 >> 4
    }

    #[inline]
    pub(crate) const fn with_purpose(self, purpose: Option<Purpose>) -> Self {
        if let Some(Purpose(code)) = purpose { Self(self.0 | (code as u32) << 4) } else { self }
    }

    #[inline]
    pub(crate) const fn references(self) -> u32 {
        (self.0 >> 8) + 1
    }

    #[inline]
    pub(crate) const fn with_references(self, references: u32) -> Self {
        Self(self.0 & 0xff | (references - 1) << 8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor(pub(crate) u8);

impl Descriptor {
    pub(crate) const FREE: Self = Self(0);
    pub(crate) const LONG: Self = Self(0xde);
    const OTHER_OWNERS: u8 = 0xd0;
    const WIDE: u8 = 0xdc;

    /// For a run of that holder, or one frame of it. If no byte can say that, it says to look in the side table.
    #[inline]
    pub(crate) const fn of(holder: Holder, is_run: bool) -> Self {
        const USER: u8 = Purpose::USER.0;
        let others = if holder.references() > 16 { 16 } else { holder.references() as u8 - 1 };
        Self(match (holder.owner(), is_run, holder.purpose(), others) {
            (Owner::Fixed, false, 0, ..16) => 0x80 | others,
            (Owner::Fixed, true, 0, ..16) => 0xe0 | others,
            (Owner::Movable, _, 0, ..16) => 0x90 | others,
            (Owner::Movable, _, USER, ..16) => 0xa0 | others,
            (Owner::Fixed, false, purpose, 0) => 0xb0 | purpose,
            (Owner::Fixed, true, purpose, 0) => 0xf0 | purpose,
            (Owner::Movable, _, purpose, 0) => 0xc0 | purpose,
            (Owner::Fixed | Owner::Movable, ..) => Self::WIDE | is_run as u8,
            (owner, ..) => {
                Self::OTHER_OWNERS | (owner as u8 - Owner::Heap as u8) << 1 | is_run as u8
            }
        })
    }

    /// The holder of the run that starts here. `None` if that is recorded elsewhere, or nothing starts here.
    #[inline]
    pub(crate) const fn holder(self) -> Option<Holder> {
        let (fixed, movable, n) = (Owner::Fixed as u32, Owner::Movable as u32, self.0 as u32 % 16);
        Some(Holder(match self.0 >> 4 {
            0x8 | 0xe => fixed | n << 8,
            0x9 => movable | n << 8,
            0xa => movable | (Purpose::USER.0 as u32) << 4 | n << 8,
            0xb | 0xf => fixed | n << 4,
            0xc => movable | n << 4,
            0xd if self.0 < Self::WIDE => Owner::Heap as u32 + n / 2,
            _ => return None,
        }))
    }

    #[inline]
    pub(crate) const fn starts_something(self) -> bool {
        self.0 >= 0x80
    }

    #[inline]
    pub(crate) const fn is_wide(self) -> bool {
        self.0 & !1 == Self::WIDE
    }

    /// Whether the next descriptors hold a length.
    #[inline]
    pub(crate) const fn is_short_run(self) -> bool {
        self.0 >= 0xe0 || self.0 & 0xf1 == Self::OTHER_OWNERS | 1
    }

    /// Whether it is a run that `client` alone holds, or such a frame that never moves and is not plain.
    #[inline]
    pub(crate) fn is_sole(self, client: Client, is_run: bool) -> bool {
        match client {
            Client::Heap => self == Self::of(Holder::of(Owner::Heap), is_run),
            Client::Kernel if is_run => self.0 == 0xe0 || self.0 >= 0xf0,
            Client::Kernel => self.0 >> 4 == 0xb,
        }
    }

    /// Whether it is one frame of the kernel's with one holder, and either no purpose or a user page's.
    #[inline]
    pub(crate) const fn is_plain_frame(self) -> bool {
        self.0 & !0x30 == 0x80
    }

    /// For one of the kernel's frames whose byte counts its holders: the same with one more, or one less.
    #[inline]
    pub(crate) const fn counted(self, change: i8) -> Option<Self> {
        let new = self.0.wrapping_add_signed(change);
        let is_counted = self.0.wrapping_sub(0x80) < 0x30;
        if is_counted && new ^ self.0 < 16 { Some(Self(new)) } else { None }
    }
}

/// A holder with its descriptor, which the optimiser can usually work out where the request is made.
#[derive(Clone, Copy)]
pub(crate) struct Label(pub(crate) Holder, pub(crate) Descriptor);

impl Label {
    #[inline]
    pub(crate) const fn of_run(holder: Holder) -> Self {
        Self(holder, Descriptor::of(holder, true))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_byte_gives_back_the_holder_that_it_was_made_of_or_sends_to_the_side_table() {
        let kinds = [(Owner::Fixed, false), (Owner::Fixed, true), (Owner::Movable, false)];
        for ((owner, is_run), purpose) in kinds
            .into_iter()
            .flat_map(|it| Purpose::all().map(Some).chain([None]).map(move |purpose| (it, purpose)))
        {
            for references in [1, 2, 16, 17, 257, Holder::MOST] {
                let holder = Holder::of(owner).with_purpose(purpose).with_references(references);
                let byte = Descriptor::of(holder, is_run);
                assert_eq!(byte.holder(), (!byte.is_wide()).then_some(holder));
                assert!(byte.is_short_run() == is_run && (references > 1 || !byte.is_wide()));
                assert!(
                    !byte.is_sole(Client::Kernel, is_run)
                        || (owner, references) == (Owner::Fixed, 1)
                );
            }
        }
        for (owner, is_run) in Owner::ALL[2..].iter().flat_map(|&it| [(it, false), (it, true)]) {
            let byte = Descriptor::of(Holder::of(owner), is_run);
            assert_eq!((byte.holder(), byte.is_short_run()), (Some(Holder::of(owner)), is_run));
        }
    }
}
