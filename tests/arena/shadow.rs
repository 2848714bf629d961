//! Operations against a shadow that knows only which blocks are live, for `model` and the fuzzer.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use framewright::arena::{Arena, Chunk};
use framewright::{MisuseKind, ResizeError};

use super::ram::{Ram, aligned, bytes, is_painted, offset, paint};
use super::subject::{Firmware, Subject};

/// What the `debug` feature adds to a block, with its header.
const RED_ZONES: usize = size_of::<[usize; 8]>() + 16;

#[derive(Clone, Debug)]
pub enum Step {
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

#[derive(Clone, Copy)]
struct Block {
    start: NonNull<u8>,
    layout: Layout,
    len: usize,
    seed: usize,
}

struct Shadow<'a> {
    arena: &'a mut dyn Subject,
    /// The addresses that blocks may have.
    granules: Range<usize>,
    live: BTreeMap<usize, Block>,
    peak: usize,
}

impl Shadow<'_> {
    fn size_for(&self, layout: Layout) -> usize {
        layout.size().max(1).next_multiple_of(if self.arena.has_red_zones() { 1 } else { 8 })
    }

    fn used(&self) -> usize {
        self.live.values().map(|block| block.len).sum()
    }

    /// The bytes from `address` to the next live block, or to the end.
    fn room_at(&self, address: usize) -> usize {
        self.live.range(address..).next().map_or(self.granules.end, |(&next, _)| next) - address
    }

    /// Where the free memory around `address` begins.
    fn gap_start(&self, address: usize) -> usize {
        let before = self.live.range(..address).next_back();
        before.map_or(self.granules.start, |(start, block)| start + block.len)
    }

    fn holder(&self, address: usize) -> Option<Block> {
        let (start, block) = self.live.range(..=address).next_back()?;
        (address < start + block.len).then_some(*block)
    }

    fn largest_gap(&self) -> usize {
        let ends = self.live.iter().map(|(start, block)| start + block.len);
        ends.chain([self.granules.start]).map(|end| self.room_at(end)).max().unwrap()
    }

    fn pick(&self, pick: usize) -> Option<Block> {
        self.live.values().nth(pick % self.live.len().max(1)).copied()
    }

    fn admit(&mut self, got: NonNull<[u8]>, layout: Layout, seed: usize) {
        let address = got.addr().get();
        assert_eq!((got.len(), address % layout.align()), (self.size_for(layout), 0));
        assert!(self.granules.contains(&address) && self.holder(address).is_none());
        assert!(self.room_at(address) >= got.len());
        paint(got.cast(), got.len(), seed);
        self.live.insert(address, Block { start: got.cast(), layout, len: got.len(), seed });
        self.peak = self.peak.max(self.used());
    }

    fn retire(&mut self, block: Block) {
        assert_eq!(self.arena.usable_size(block.start), Ok(block.len));
        assert!(is_painted(block.start, block.len, block.seed));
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
            Some(got) => self.admit(got, layout, seed),
            None => {
                let zones =
                    if self.arena.has_red_zones() { RED_ZONES + 8 + layout.align() } else { 0 };
                let needed = self.size_for(layout) + layout.align().saturating_sub(8) + zones;
                assert!(needed > promised, "{layout:?} refused; {promised} promised");
            }
        }
    }

    fn resize(&mut self, block: Block, size: usize, may_move: bool, seed: usize) {
        let used = self.used();
        self.retire(block);
        let new = aligned(size, block.layout.align());
        let start = block.start.addr().get();
        let fits = self.size_for(new) <= self.room_at(start);
        let around = self.room_at(self.gap_start(start));
        let may_slide = may_move && new.align() <= 8 && self.size_for(new) <= around;
        // SAFETY: the block is live, and only the result is used after a success.
        match unsafe { self.arena.resize(block.start, block.layout, size, may_move) } {
            Ok(got) if self.arena.has_red_zones() => {
                assert!(may_move || got.cast() == block.start);
                assert!(is_painted(got.cast(), size.min(block.layout.size()), block.seed));
                self.admit(got, new, seed);
            }
            Err(error) if self.arena.has_red_zones() => {
                assert!(error == ResizeError::NoRoom && size > block.len);
                self.live.insert(start, block);
            }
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
            Some(block) if block.len != self.size_for(bytes(size)) => MisuseKind::WrongSize,
            Some(block) => return self.free(Block { layout: bytes(size), ..block }),
        };
        // SAFETY: the free is wrong, so it is refused.
        let misuse = unsafe { self.arena.free(pointer, bytes(size)) }.unwrap_err();
        // Between two blocks there are also red zones, and blocks in quarantine.
        let is_beside = self.arena.has_red_zones() && kind == MisuseKind::Double;
        let kind =
            if is_beside && misuse.kind == MisuseKind::Interior { misuse.kind } else { kind };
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

/// What keeps a range.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Arena,
    Heap,
    /// With a second bank that serves nothing, but takes every call off the path for a sole one.
    HeapOfTwoBanks,
}

/// Runs `steps` in a new range of `size`, of which all but `open` bytes are taken from the start.
pub fn check(form: Form, size: usize, skew: usize, open: usize, steps: Vec<Step>) {
    let mut ram = Ram::new(size + skew);
    let memory = &mut ram.bytes()[skew..];
    let base = memory.as_ptr().addr();
    let mut arena = Arena::new(memory).unwrap();
    let all = addresses(base, arena.chunks().next().unwrap());
    let subject: &mut dyn Subject = match form {
        Form::Arena => &mut arena,
        Form::Heap => &mut Firmware::new(memory, false),
        Form::HeapOfTwoBanks => &mut Firmware::new(memory, true),
    };
    let ballast = all.len().checked_sub(open).map(|size| subject.alloc(bytes(size)).unwrap());
    play(subject, base..base + size, all, ballast, &[], steps);
}

/// Where a `chunk` of the range at `base` lies.
pub fn addresses(base: usize, chunk: Chunk) -> Range<usize> {
    let start = base + chunk.offset.get() as usize;
    start..start + chunk.size.get() as usize
}

/// Runs `steps` on the keeper of `range`, whose blocks lie in `all`, and then frees everything. It may
/// have `ballast` at the start, which no step touches, and `inherited` blocks. Its peak is what it uses now.
pub fn play(
    arena: &mut dyn Subject,
    range: Range<usize>,
    all: Range<usize>,
    ballast: Option<NonNull<[u8]>>,
    inherited: &[NonNull<[u8]>],
    steps: Vec<Step>,
) {
    let ballast_len = ballast.map_or(0, NonNull::len);
    let granules = all.start + ballast_len..all.end;
    let mut shadow = Shadow { arena, granules, live: BTreeMap::new(), peak: 0 };
    inherited.iter().for_each(|&block| shadow.admit(block, bytes(block.len()), block.len()));
    // The smallest ranges have one bin to each doubling.
    let bins_a_doubling = if range.len() < 640 { 1 } else { 4 };

    for (seed, step) in steps.into_iter().enumerate() {
        let backward = matches!(step, Step::Stray { shift: ..0, .. });
        if ballast.is_none() || !backward {
            shadow.run(step, seed);
        }
        let stats = shadow.arena.stats();
        assert_eq!(stats.used.get() as usize, shadow.used() + ballast_len);
        assert_eq!((stats.used + stats.free + stats.overhead).get() as usize, range.len());
        let (largest, gap) = (stats.largest_free.get() as usize, shadow.largest_gap());
        let peak = (stats.peak.get() as usize, shadow.peak + ballast_len);
        assert!(largest <= gap && peak.0 >= peak.1, "{largest} of {gap}");
        if !shadow.arena.has_red_zones() {
            assert!(gap <= largest + largest / bins_a_doubling, "{largest} of {gap}");
            assert_eq!(peak.0, peak.1);
        }
        if seed % 16 == 0 {
            shadow.arena.validate().unwrap();
            if let Some(chunks) = shadow.arena.chunks() {
                let used = chunks.into_iter().filter(|chunk| chunk.used).skip(ballast.iter().len());
                let starts = used.map(|chunk| addresses(range.start, chunk).start);
                assert!(starts.eq(shadow.live.keys().copied()));
            }
        }
    }

    while let Some(block) = shadow.pick(0) {
        shadow.free(block);
    }
    if let Some(ballast) = ballast {
        // SAFETY: the block is live, and is forgotten.
        unsafe { shadow.arena.free(ballast.cast(), bytes(ballast_len)) }.unwrap();
    }
    let stats = shadow.arena.stats();
    let (free, zones) = if shadow.arena.has_red_zones() {
        (stats.free, RED_ZONES)
    } else {
        (stats.largest_free, 0)
    };
    assert_eq!(free.get() as usize, all.len());
    assert!(all.len() <= zones || shadow.arena.alloc(bytes(all.len() - zones)).is_some());
    shadow.arena.validate().unwrap();
}
