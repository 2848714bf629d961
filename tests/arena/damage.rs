//! A stray byte in a free chunk's sizes or links is reported or harmless, with or without `poison`.

use std::alloc::GlobalAlloc;
use std::ptr::NonNull;

use framewright::MisuseKind;
use framewright::arena::{Bank, Heap};

use super::firmware::{give, take};
use super::ram::{Dice, KIB, Ram, bytes, offset};

const SIZE: usize = 2 * KIB;

/// A heap whose blocks are never written, so that every stale size and link stays in them.
struct Scene {
    heap: Heap,
    live: Vec<(NonNull<u8>, usize)>,
    dice: Dice,
}

impl Scene {
    fn churned(ram: &Ram, seed: u8) -> Self {
        let heap = Heap::new();
        // SAFETY: the last scene on this memory is gone.
        heap.init(unsafe { Bank::from_raw(ram.start().as_ptr(), SIZE) }).unwrap();
        heap.on_misuse(|misuse| assert_eq!(misuse.kind, MisuseKind::WriteAfterFree));
        let mut scene = Self { heap, live: Vec::new(), dice: Dice::new(seed) };
        (0..60).for_each(|_| scene.step());
        scene
    }

    fn admit(&mut self, block: NonNull<u8>, size: usize) {
        let apart = |&(other, len): &(NonNull<u8>, usize)| {
            offset(other, len as isize) <= block || offset(block, size as isize) <= other
        };
        assert!(self.live.iter().all(apart), "a live block was handed out");
        self.live.push((block, size));
    }

    fn step(&mut self) {
        let size = [8, 8, 8, 16, 24, 24, 40, 72][self.dice.below(8)];
        if self.dice.below(24) >= self.live.len() {
            return take(&self.heap, size).into_iter().for_each(|block| self.admit(block, size));
        }
        let (block, old) = self.live.swap_remove(self.dice.below(self.live.len()));
        if self.dice.below(4) > 0 {
            return give(&self.heap, block, old);
        }
        // SAFETY: the block is live, and only the result is used after a success.
        match NonNull::new(unsafe { self.heap.realloc(block.as_ptr(), bytes(old), size) }) {
            Some(resized) => self.admit(resized, size),
            None => self.admit(block, old),
        }
    }

    /// Frees everything, which uses every chunk, and returns how many reports there were.
    fn finish(self) -> u32 {
        self.live.iter().for_each(|&(block, size)| give(&self.heap, block, size));
        let all = self.heap.free();
        assert_eq!(self.heap.used(), 0);
        assert!(take(&self.heap, all).is_some(), "memory was lost");
        self.heap.validate().unwrap();
        self.heap.stats().misuses
    }
}

#[test]
fn every_byte_past_a_block_is_reported_when_the_block_is_freed() {
    let ram = Ram::new(SIZE);
    for (hole, change) in [8, 16, 200].into_iter().flat_map(|it| (0..=255).map(move |by| (it, by)))
    {
        let mut scene = Scene::churned(&ram, 0);
        scene.live.drain(..).for_each(|(block, size)| give(&scene.heap, block, size));
        let [block, gone, wall, last] =
            [24, hole, 24, 32].map(|size| take(&scene.heap, size).unwrap());
        scene.admit(wall, 24);
        give(&scene.heap, gone, hole);
        // The chunk that was made last may hold nothing to overwrite.
        give(&scene.heap, last, 32);
        // SAFETY: the byte is in memory that the test owns.
        unsafe { gone.write(gone.read() ^ change) };
        give(&scene.heap, block, 24);
        assert_eq!(scene.heap.stats().misuses, u32::from(change != 0), "{hole}, {change}");
        (0..20).for_each(|_| scene.step());
        scene.finish();
        if cfg!(miri) && change == 2 {
            break;
        }
    }
}

/// The stray word claims a size of 0, or one that ends in a neighbour, and every word of the neighbours agrees with it.
#[test]
fn a_stray_size_is_reported_though_the_live_blocks_beside_it_hold_the_same_value() {
    let ram = Ram::new(SIZE);
    let strays = [(15, 1), (15, 9), (15, -7), (15, -15), (0, 1), (0, -7)];
    for ((word, value), call) in
        strays.into_iter().flat_map(|it| (0..2).map(move |call| (it, call)))
    {
        let mut scene = Scene::churned(&ram, 0);
        scene.live.drain(..).for_each(|(block, size)| give(&scene.heap, block, size));
        let [before, gone, after] = [64; 3].map(|size| take(&scene.heap, size).unwrap());
        give(&scene.heap, gone, 64);
        scene.heap.validate().unwrap();
        // SAFETY: all three lie in memory that the test owns.
        unsafe {
            [before, after].iter().for_each(|it| it.cast::<[i32; 16]>().write([value; 16]));
            gone.cast::<i32>().add(word).write(value);
        }
        scene.live.extend([(before, 64), (after, 64)]);
        if call == 0 {
            scene.admit(take(&scene.heap, 16).unwrap(), 16);
        } else {
            give(&scene.heap, scene.live.remove(usize::from(word != 0)).0, 64);
        }
        assert_eq!(scene.heap.stats().misuses, 1, "{value} in word {word}, call {call}");
        scene.finish();
    }
}

#[test]
#[cfg_attr(miri, ignore = "too many heaps")]
fn no_byte_of_a_size_or_link_gives_a_block_two_owners_or_loses_memory() {
    let (ram, mut writes, mut reports) = (Ram::new(SIZE), 0, 0);
    for seed in 0..3 {
        let mut blocks = Scene::churned(&ram, seed).live;
        blocks.sort();
        let mut words = Vec::new();
        for pair in blocks.windows(2) {
            let (start, end) = (offset(pair[0].0, pair[0].1 as isize), pair[1].0);
            let of_chunk = [start, offset(end, -12), offset(end, -8), offset(end, -4)];
            words.extend(of_chunk.into_iter().filter(|word| (start..end).contains(word)));
        }
        words.dedup();
        // Any value of a word's low byte may lead to a neighbour. The others lead far away.
        let changes = || (1..=255).map(|by| (0, by)).chain([(1, 1), (1, 2), (1, 0x80), (3, 0x80)]);
        for (word, (byte, change)) in words.iter().flat_map(|&it| changes().map(move |by| (it, by)))
        {
            let mut scene = Scene::churned(&ram, seed);
            // SAFETY: the byte is in memory that the test owns.
            unsafe { word.add(byte).write(word.add(byte).read() ^ change) };
            (0..30).for_each(|_| scene.step());
            (writes, reports) = (writes + 1, reports + scene.finish());
        }
    }
    assert!(writes > 3000 && reports > writes / 2, "{reports} of {writes}");
}
