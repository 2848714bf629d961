//! Random operations against a shadow that knows only which blocks are live.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::NonNull;

use framewright::MisuseKind;
use framewright::ResizeError;
use framewright::arena::{Arena, usable_size_for};
use proptest::prelude::*;

use crate::ram::{KIB, MIB, Ram, aligned, bytes, is_painted, offset, paint};

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        size: usize,
        align: usize,
    },
    Free {
        pick: usize,
    },
    Resize {
        pick: usize,
        size: usize,
        may_move: bool,
    },
    /// A free near a live block, which goes ahead only if it is right.
    Stray {
        pick: usize,
        shift: isize,
        size: usize,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![4 => 0..40usize, 4 => 0..600usize, 1 => 0..9000usize];
    let align = prop_oneof![3 => 0..4u32, 1 => 4..11u32].prop_map(|power| 1usize << power);
    let pick = || 0..10_000usize;
    prop_oneof![
        8 => (size(), align).prop_map(|(size, align)| Step::Allocate { size, align }),
        6 => pick().prop_map(|pick| Step::Free { pick }),
        3 => (pick(), size(), any::<bool>())
            .prop_map(|(pick, size, may_move)| Step::Resize { pick, size, may_move }),
        2 => (pick(), prop_oneof![Just(0), -700..700isize], size())
            .prop_map(|(pick, shift, size)| Step::Stray { pick, shift, size }),
    ]
}

#[derive(Clone, Copy)]
struct Block {
    start: NonNull<u8>,
    layout: Layout,
    seed: usize,
}

struct Shadow<'a> {
    arena: Arena<'a>,
    /// The addresses that blocks may have.
    granules: std::ops::Range<usize>,
    live: BTreeMap<usize, Block>,
    peak: usize,
}

impl Shadow<'_> {
    fn used(&self) -> usize {
        self.live.values().map(|block| usable_size_for(block.layout)).sum()
    }

    /// The bytes from `address` to the next live block, or to the end.
    fn room_at(&self, address: usize) -> usize {
        self.live.range(address..).next().map_or(self.granules.end, |(&next, _)| next) - address
    }

    /// Where the free memory around `address` begins.
    fn gap_start(&self, address: usize) -> usize {
        let before = self.live.range(..address).next_back();
        before.map_or(self.granules.start, |(start, block)| start + usable_size_for(block.layout))
    }

    fn holder(&self, address: usize) -> Option<Block> {
        let (start, block) = self.live.range(..=address).next_back()?;
        (address < start + usable_size_for(block.layout)).then_some(*block)
    }

    fn largest_gap(&self) -> usize {
        let ends = self.live.iter().map(|(start, block)| start + usable_size_for(block.layout));
        ends.chain([self.granules.start]).map(|end| self.room_at(end)).max().unwrap()
    }

    fn pick(&self, pick: usize) -> Option<Block> {
        self.live.values().nth(pick % self.live.len().max(1)).copied()
    }

    fn admit(&mut self, got: NonNull<[u8]>, layout: Layout, seed: usize) {
        let address = got.addr().get();
        assert_eq!((got.len(), address % layout.align()), (usable_size_for(layout), 0));
        assert!(self.granules.contains(&address) && self.holder(address).is_none());
        assert!(self.room_at(address) >= got.len());
        paint(got.cast(), got.len(), seed);
        self.live.insert(address, Block { start: got.cast(), layout, seed });
        self.peak = self.peak.max(self.used());
    }

    fn retire(&mut self, block: Block) {
        assert_eq!(self.arena.usable_size(block.start), Ok(usable_size_for(block.layout)));
        assert!(is_painted(block.start, usable_size_for(block.layout), block.seed));
        self.live.remove(&block.start.addr().get());
    }

    fn free(&mut self, block: Block) {
        self.retire(block);
        // SAFETY: the block is live, and is forgotten.
        unsafe { self.arena.free(block.start, block.layout) }.unwrap();
    }

    fn alloc(&mut self, layout: Layout, seed: usize) {
        let promised = self.arena.stats().largest_free.get() as usize;
        match self.arena.alloc(layout) {
            Ok(got) => self.admit(got, layout, seed),
            Err(_) => {
                let needed = usable_size_for(layout) + layout.align().saturating_sub(8);
                assert!(needed > promised, "{layout:?} refused; {promised} promised");
            }
        }
    }

    fn resize(&mut self, block: Block, size: usize, may_move: bool, seed: usize) {
        let used = self.used();
        self.retire(block);
        let new = aligned(size, block.layout.align());
        let start = block.start.addr().get();
        let fits = usable_size_for(new) <= self.room_at(start);
        let around = self.room_at(self.gap_start(start));
        let may_slide = may_move && new.align() <= 8 && usable_size_for(new) <= around;
        let resize = if may_move { Arena::resize } else { Arena::resize_in_place };
        // SAFETY: the block is live, and only the result is used after a success.
        match unsafe { resize(&mut self.arena, block.start, block.layout, size) } {
            Ok(got) => {
                assert_eq!(got.cast() == block.start, fits);
                assert!(fits || may_move);
                assert!(is_painted(got.cast(), size.min(block.layout.size()), block.seed));
                // A block that moves down over its old place never takes both at once.
                let slid = (got.addr().get()..got.addr().get() + got.len()).contains(&start);
                assert!(fits || slid || !may_slide);
                self.peak = self.peak.max(if slid { 0 } else { used + got.len() });
                self.admit(got, new, seed);
            }
            Err(error) => {
                assert_eq!((error, fits, may_slide), (ResizeError::NoRoom, false, false));
                self.live.insert(block.start.addr().get(), block);
            }
        }
    }

    fn stray(&mut self, pointer: NonNull<u8>, size: usize) {
        let address = pointer.addr().get();
        let kind = match self.holder(address) {
            None if self.granules.contains(&address) => MisuseKind::Double,
            None => MisuseKind::Foreign,
            Some(block) if block.start != pointer => MisuseKind::Interior,
            Some(block) if usable_size_for(block.layout) != usable_size_for(bytes(size)) => {
                MisuseKind::WrongSize
            }
            Some(block) => return self.free(Block { layout: bytes(size), ..block }),
        };
        // SAFETY: the free is wrong, so it is refused.
        let misuse = unsafe { self.arena.free(pointer, bytes(size)) }.unwrap_err();
        assert_eq!((misuse.kind, misuse.address), (kind, address as u64));
    }

    fn run(&mut self, step: Step, seed: usize) -> Option<()> {
        match step {
            Step::Allocate { size, align } => self.alloc(aligned(size, align), seed),
            Step::Free { pick } => self.free(self.pick(pick)?),
            Step::Resize { pick, size, may_move } => {
                self.resize(self.pick(pick)?, size, may_move, seed);
            }
            Step::Stray { pick, shift, size } => {
                self.stray(offset(self.pick(pick)?.start, shift), size);
            }
        }
        Some(())
    }
}

/// Runs `steps` in a range of `size`, of which all but `open` bytes are taken from the start.
fn check(size: usize, skew: usize, open: usize, steps: Vec<Step>) {
    let mut ram = Ram::new(size + skew);
    let base = ram.start().addr().get() + skew;
    let mut arena = Arena::new(&mut ram.bytes()[skew..]).unwrap();
    let new = arena.stats();
    let first = base + arena.chunks().next().unwrap().offset.get() as usize;
    let end = first + new.free.get() as usize;
    let ballast = (end - first).checked_sub(open).map(|size| arena.alloc(bytes(size)).unwrap());
    let ballast_len = ballast.map_or(0, NonNull::len);
    let granules = first + ballast_len..end;
    let mut shadow = Shadow { arena, granules, live: BTreeMap::new(), peak: 0 };

    for (seed, step) in steps.into_iter().enumerate() {
        let backward = matches!(step, Step::Stray { shift: ..0, .. });
        if ballast.is_none() || !backward {
            shadow.run(step, seed);
        }
        let stats = shadow.arena.stats();
        assert_eq!(stats.used.get() as usize, shadow.used() + ballast_len);
        assert_eq!(stats.peak.get() as usize, shadow.peak + ballast_len);
        assert_eq!((stats.used + stats.free + stats.overhead).get() as usize, size);
        let (largest, gap) = (stats.largest_free.get() as usize, shadow.largest_gap());
        assert!(largest <= gap && gap <= largest + largest / 4, "{largest} of {gap}");
        if seed % 16 == 0 {
            shadow.arena.validate().unwrap();
            let used = shadow.arena.chunks().filter(|chunk| chunk.used).skip(ballast.iter().len());
            let starts = used.map(|chunk| base + chunk.offset.get() as usize);
            assert!(starts.eq(shadow.live.keys().copied()));
        }
    }

    while let Some(block) = shadow.pick(0) {
        shadow.free(block);
    }
    if let Some(ballast) = ballast {
        // SAFETY: the block is live, and is forgotten.
        unsafe { shadow.arena.free(ballast.cast(), bytes(ballast_len)) }.unwrap();
    }
    assert_eq!(shadow.arena.stats().largest_free, new.free);
    assert!(shadow.arena.alloc(bytes(end - first)).is_ok());
    shadow.arena.validate().unwrap();
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec(step(), 0..if cfg!(miri) { 40 } else { 800 })
}

proptest! {
    #![proptest_config(crate::seeded::config(64))]

    #[test]
    fn a_small_arena_agrees_with_its_shadow(size in 640..4 * KIB, skew in 0..16usize, steps in steps()) {
        check(size, skew, usize::MAX, steps);
    }

    #[test]
    fn a_larger_arena_agrees_with_its_shadow(size in 4 * KIB..200 * KIB, steps in steps()) {
        check(size, 0, usize::MAX, steps);
    }

    #[test]
    #[cfg_attr(miri, ignore = "2 MiB takes too long")]
    fn the_far_end_of_a_large_arena_agrees_with_its_shadow(open in 256..4 * KIB, steps in steps()) {
        check(2 * MIB, 0, open * 8, steps);
    }
}
