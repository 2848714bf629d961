//! The refusals that several layers have in common.
#![forbid(unsafe_code)]

use core::fmt;

use super::misuse::Misuse;

/// A [`Cache`](crate::Cache), a [`Pool`](crate::sweep::Pool) or a [`FixedPool`](crate::arena::FixedPool)
/// had no room. Holds the value that was to go in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Refused<T>(pub(crate) T);

const REFUSED: &str = "out of memory: every slot is taken, and there are no frames for more";

impl<T> Refused<T> {
    /// The value. Takes constant time, in any context.
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REFUSED)
    }
}

impl<T> core::error::Error for Refused<T> {}

#[cfg(feature = "defmt-1")]
impl<T> defmt::Format for Refused<T> {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{=str}", REFUSED);
    }
}

/// Why a block was not resized. It is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt-1", derive(defmt::Format))]
#[non_exhaustive]
pub enum ResizeError {
    /// There is not enough free memory where the block would have to be.
    NoRoom,
    /// The pointer and size are not those of a live block.
    Misuse(Misuse),
}

impl From<Misuse> for ResizeError {
    #[inline]
    fn from(misuse: Misuse) -> Self {
        Self::Misuse(misuse)
    }
}

impl fmt::Display for ResizeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRoom => f.write_str("no room to resize the block"),
            Self::Misuse(misuse) => misuse.fmt(f),
        }
    }
}

impl core::error::Error for ResizeError {}
