//! The orders in which things are allocated and freed.

use core::hint::black_box;

use crate::counter::Counter;

/// Things that `churn` keeps, and that `burst` and `scatter` take at once.
const HELD: usize = 1024;
const STEPS: usize = 16 * HELD;

#[derive(Clone, Copy)]
pub enum Pattern {
    /// Each is freed at once.
    Pair,
    /// A random one of those that are held is replaced.
    Churn,
    /// All are taken, and then all freed in that order.
    Burst,
    /// All are taken, and then all freed in an order far from that.
    Scatter,
}

impl Pattern {
    pub const ALL: [Self; 4] = [Self::Pair, Self::Churn, Self::Burst, Self::Scatter];

    pub fn name(self) -> &'static str {
        ["pair", "churn", "burst", "scatter"][self as usize]
    }
}

/// The two calls of one allocator for one kind of thing. Neither is ever inlined into a loop.
pub struct Calls<Handle> {
    pub alloc: fn() -> Handle,
    /// Takes what `alloc` gave, once.
    pub free: unsafe fn(Handle),
}

impl<Handle> Calls<Handle> {
    /// Instructions for an allocation and its free, with the loop around them.
    #[inline(never)]
    fn play(&self, pattern: Pattern, counter: Counter) -> f64 {
        let &Self { alloc, free } = black_box(self);
        let mut held = [const { None }; HELD];
        let fill = |slot: &mut Option<Handle>| *slot = Some(alloc());
        // SAFETY: only `fill` puts a handle in a slot, and this takes it out.
        let clear = |slot: &mut Option<Handle>| slot.take().map(|handle| unsafe { free(handle) });
        if matches!(pattern, Pattern::Churn) {
            held.iter_mut().for_each(fill);
        }
        let instructions = counter.count(|| match pattern {
            // SAFETY: just allocated.
            Pattern::Pair => (0..STEPS).for_each(|_| unsafe { free(alloc()) }),
            Pattern::Churn => {
                let mut random = 1_u32;
                for _ in 0..STEPS {
                    random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                    let slot = &mut held[(random >> 16) as usize % HELD];
                    clear(slot);
                    fill(slot);
                }
            }
            Pattern::Burst => (0..STEPS / HELD).for_each(|_| {
                held.iter_mut().for_each(fill);
                held.iter_mut().for_each(|slot| _ = clear(slot));
            }),
            Pattern::Scatter => (0..STEPS / HELD).for_each(|_| {
                held.iter_mut().for_each(fill);
                // An odd stride reaches every slot once.
                (0..HELD).for_each(|i| _ = clear(&mut held[i * 395 % HELD]));
            }),
        });
        held.iter_mut().for_each(|slot| _ = clear(slot));
        instructions / STEPS as f64
    }

    /// Instructions for an allocation and its free once the allocator has been used for a while,
    /// less those of the same loop around two empty functions.
    pub fn cost(&self, pattern: Pattern, counter: Counter) -> f64 {
        let empty = Calls::<usize> { alloc: || 0, free: |_| {} };
        self.play(pattern, counter);
        self.play(pattern, counter) - empty.play(pattern, counter)
    }
}
