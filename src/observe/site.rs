//! What live memory is charged to.
#![forbid(unsafe_code)]

use core::fmt;
use core::panic::Location;

/// Who answers for a block in a [`Profile`](super::Profile). A `&'static str` converts to a tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
// A zero tag keeps an empty profile in `.bss`.
#[repr(u8)]
pub enum Site {
    /// Nobody claimed the block.
    Untagged,
    /// A name, such as that of a subsystem or a task. Tags with the same text are one site.
    Tag(&'static str),
    /// A place in the source; see [`Site::here`].
    Source(&'static Location<'static>),
    /// An address in the program, such as a return address, for `addr2line` to name.
    Code(usize),
}

impl Site {
    /// The place of this call, or of the caller's if that is `#[track_caller]`. Takes constant time
    /// in any context.
    #[must_use]
    #[track_caller]
    pub const fn here() -> Self {
        Self::Source(Location::caller())
    }
}

impl From<&'static str> for Site {
    fn from(tag: &'static str) -> Self {
        Self::Tag(tag)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Untagged => f.write_str("(untagged)"),
            Self::Tag(tag) => f.write_str(tag),
            Self::Source(place) => place.fmt(f),
            Self::Code(address) => write!(f, "{address:#x}"),
        }
    }
}

#[cfg(feature = "defmt-1")]
impl defmt::Format for Site {
    fn format(&self, f: defmt::Formatter<'_>) {
        match *self {
            Self::Untagged => defmt::write!(f, "(untagged)"),
            Self::Tag(tag) => defmt::write!(f, "{=str}", tag),
            Self::Source(at) => {
                defmt::write!(f, "{=str}:{=u32}:{=u32}", at.file(), at.line(), at.column())
            }
            Self::Code(address) => defmt::write!(f, "{=u64:#x}", address as u64),
        }
    }
}
