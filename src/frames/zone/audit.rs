//! What `validate` finds in the frames' records.

use crate::base::extent::Frame;

/// What is wrong, and near which frame.
pub(crate) type Finding<T = ()> = Result<T, (&'static str, Frame)>;

pub(crate) fn check(holds: bool, otherwise: &'static str, near: Frame) -> Finding {
    if holds { Ok(()) } else { Err((otherwise, near)) }
}
