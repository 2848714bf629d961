//! The steps of the arena's shadow, for the two targets that take them.

use framewright_fuzz::Record;

use crate::shadow::Step;

pub fn step(mut it: Record) -> Step {
    let (kind, pick) = (it.below(16), it.below(1 << 16));
    let size = it.below_one_of(&[40, 40, 40, 600, 600, 600, 2100, 9000]);
    match kind {
        0..6 => Step::Allocate { size, align: 1 << it.below_one_of(&[4, 4, 4, 13]) },
        6..10 => Step::Free { pick },
        10..13 => Step::Resize { pick, size, may_move: it.flag() },
        _ => {
            let shift = (it.below(1400) as isize - 700) * it.one_of(&[0, 1]);
            Step::Stray { pick, shift: shift & it.one_of(&[!0, !7]), size }
        }
    }
}
