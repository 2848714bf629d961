//! Seeded random calls on patterned blocks, checked against a shadow of what is live.

use std::collections::BTreeMap;

use framewright::platform::{Hosted, Local, Platform};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;

use crate::machine::*;

#[derive(Clone, Debug)]
enum Call {
    Alloc { size: usize, align: usize, copies: usize },
    Free { first: Index, count: usize },
    Resize(Index, usize),
    ResizeInPlace(Index, usize),
    UseAllOf(Index),
    Migrate(usize),
    Tick,
    Drain,
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![
        8 => 1..=1100usize,
        4 => 1000..20_000usize,
        2 => (1..5usize, 0..130usize).prop_map(|(frames, off)| frames * 4096 + 64 - off),
        1 => 100_000..300_000usize,
    ]
}

fn call() -> impl Strategy<Value = Call> {
    let align = prop_oneof![4 => 0..4u32, 1 => 4..15u32].prop_map(|shift| 1 << shift);
    let several = || prop_oneof![6 => Just(1), 1 => 2..90usize];
    prop_oneof![
        20 => (size(), align, several())
            .prop_map(|(size, align, copies)| Call::Alloc { size, align, copies }),
        18 => (any::<Index>(), several()).prop_map(|(first, count)| Call::Free { first, count }),
        10 => (any::<Index>(), size()).prop_map(|(index, size)| Call::Resize(index, size)),
        5 => (any::<Index>(), size()).prop_map(|(index, size)| Call::ResizeInPlace(index, size)),
        3 => any::<Index>().prop_map(Call::UseAllOf),
        3 => (0..6usize).prop_map(Call::Migrate),
        2 => Just(Call::Tick),
        1 => Just(Call::Drain),
    ]
}

/// Live blocks by address, each with its usable length.
#[derive(Default)]
struct Shadow(BTreeMap<usize, (Block, usize)>);

impl Shadow {
    fn insert(&mut self, block: Block, usable: usize) {
        let start = block.address();
        assert!(usable >= block.layout.size());
        let before = self.0.range(..start + usable).next_back();
        assert!(before.is_none_or(|(other, (_, length))| other + length <= start), "overlap");
        self.0.insert(start, (block, usable));
    }

    fn remove(&mut self, index: Index) -> Option<Block> {
        let address = *self.0.keys().nth(index.index(self.0.len().max(1)))?;
        self.0.remove(&address).map(|(block, _)| block)
    }
}

fn play<P: Platform>(ram: usize, calls: &[Call]) {
    let (memory, mut shadow) = (started::<P>(ram), Shadow::default());
    let keep = |shadow: &mut Shadow, block: Block| {
        let usable = block.usable(memory);
        shadow.insert(block, usable);
    };
    for (step, call) in calls.iter().enumerate() {
        match *call {
            Call::Alloc { size, align, copies } => {
                for block in (0..copies).map_while(|_| Block::try_new(memory, size, align)) {
                    assert!(block.usable(memory) >= memory.usable_size_for(block.layout));
                    keep(&mut shadow, block);
                }
            }
            Call::Free { first, count } => {
                free_all(memory, (0..count).map_while(|_| shadow.remove(first)));
            }
            Call::Resize(index, _) | Call::ResizeInPlace(index, _) | Call::UseAllOf(index) => {
                let Some(mut block) = shadow.remove(index) else { continue };
                match *call {
                    Call::Resize(_, size) => _ = block.resize(memory, size),
                    Call::ResizeInPlace(_, size) => _ = block.resize_in_place(memory, size),
                    _ => block.spread(memory),
                }
                keep(&mut shadow, block);
            }
            Call::Migrate(cpu) => run_on(cpu, 0),
            Call::Tick => memory.frames().tick(),
            Call::Drain => memory.frames().drain(),
        }
        if step % 16 == 0 {
            let (stats, live) = (memory.stats(), shadow.0.values().map(|(_, usable)| usable));
            assert_eq!(stats.used().get(), live.sum::<usize>() as u64);
            assert_eq!(
                stats.held().get(),
                memory.frames().stats().used.get() * P::FRAME_SIZE as u64
            );
            memory.validate().unwrap();
        }
    }
    free_all(memory, shadow.0.into_values().map(|(block, _)| block));
    assert_all_returned(memory);
}

fn check<P: Platform>(cases: u32) {
    // The smallest machine runs out of memory in most cases. Only the largest caches medium blocks.
    let ram = prop_oneof![Just(768 * KIB), Just(6 * MIB), Just(48 * MIB)];
    let case = (ram, prop::collection::vec(call(), 0..rounds(400)));
    let outcome = TestRunner::new(crate::seeded::config(cases)).run(&case, |(ram, calls)| {
        run_on(0, 0);
        play::<P>(ram, &calls);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn the_shared_heap_agrees_with_its_shadow() {
    check::<Smp>(40);
}

#[test]
fn the_single_owner_heap_agrees_with_its_shadow() {
    check::<Local<Smp>>(40);
}

#[test]
fn heaps_on_the_smallest_and_the_largest_frames_agree_with_their_shadows() {
    check::<Hosted<TestCpus, 64>>(12);
    check::<Hosted<TestCpus, 65_536>>(12);
}
