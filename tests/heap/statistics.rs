//! The figures, and the tables made of them.

use framewright::{Cache, SlabStats};

use crate::machine::*;

#[test]
fn a_class_counts_its_slots_requests_and_failures() {
    let memory = smp(MIB);
    let class = || memory.classes().find(|class| class.size.get() == 640).unwrap();
    let mut blocks = exhaust(memory, 632);
    let count = blocks.len() as u64;
    free_all(memory, blocks.drain(..3));
    let SlabStats { slots, used, cached, requests, failures, frames, .. } = class();
    assert_eq!((slots, used, cached, requests, failures), (count, count - 3, 3, count + 1, 1));
    assert_eq!(frames.get() * 4096, memory.stats().slabs.total().get());
    assert_eq!(memory.classes().filter(|class| class.requests != 0).count(), 1);
}

#[test]
fn a_freed_chunk_goes_from_used_to_free() {
    let memory = smp(4 * MIB);
    let [_kept, gone] = [2048; 2].map(|size| Block::new(memory, size));
    let before = memory.stats().spans;
    gone.free(memory);
    let after = memory.stats().spans;
    assert_eq!([before.used.get(), after.used.get()], [4096, 2048]);
    assert_eq!((after.free.get(), after.overhead), (before.free.get() + 2048, before.overhead));
}

#[test]
fn the_caches_capacity_is_that_of_every_cpus_full_magazines() {
    let memory = smp(16 * MIB);
    let one_of_each: u64 = memory.classes().map(|class| class.size.get()).sum();
    let (blocks, mut most) = ((0..200).map(|_| Block::new(memory, 8)).collect::<Vec<_>>(), 0);
    for block in blocks {
        block.free(memory);
        most = most.max(memory.classes().next().unwrap().cached);
    }
    assert_eq!(memory.stats().cache_capacity.get(), 4 * most * one_of_each);
}

#[test]
fn the_parts_add_up_to_the_whole_before_the_start_when_full_and_when_empty() {
    let memory = unstarted::<Smp>();
    assert_eq!((memory.stats().held().get(), memory.classes().count()), (0, 0));
    assert!(memory.report().to_string().contains("0 frames = 0 free"));
    start(memory, 2 * MIB);
    let whole = || {
        let caches: u64 = memory.frames().caches().map(|cache| cache.frames.get()).sum();
        assert_eq!(memory.stats().boot.total().get(), 32_768);
        memory.stats().held().get() + (free_frames(memory) + caches) * 4096
    };
    let at_first = whole();
    let (small, large) = (cache(memory.frames()), cache(memory.frames()));
    let objects = (small.alloc([0u8; 100]).unwrap(), large.alloc([0u8; 8192]).unwrap());
    let (mut rng, mut blocks) = (fastrand::Rng::with_seed(1), Vec::new());
    while let Some(block) = Block::try_new(memory, mixed_size(&mut rng).min(9000), 8) {
        blocks.push(block);
    }
    assert_eq!(whole(), at_first);
    free_all(memory, blocks);
    drop(objects);
    assert_eq!(whole(), at_first);
}

#[test]
fn the_report_has_a_row_for_each_zone_tier_class_and_cache_in_use() {
    let memory = smp(4 * MIB);
    let tasks = Box::leak(Box::new(Cache::new("task", memory.frames())));
    let _held = (tasks.alloc([0u8; 200]), tasks.alloc([0; 200]), Block::new(memory, 100));
    let _frames = memory.frames().request(7).alloc().unwrap();
    let report = memory.report().to_string();
    let row = |name: &str| {
        let row = report.lines().find(|line| line.starts_with(name)).expect(&report);
        row.split_whitespace().collect::<Vec<_>>()
    };
    assert_eq!(row("task")[1..4], ["200", "2", "0"]);
    assert_eq!(row("heap-104")[1..3], ["104", "1"]);
    assert_eq!(row("slabs")[1], "104");
    assert_eq!(row("0x100000")[1], "0x400000");
    assert!(
        report.contains("heap + 1 caches + 7 other") && !report.contains("heap-112"),
        "{report}"
    );
    let table: Vec<_> = report.lines().skip_while(|line| !line.starts_with("name ")).collect();
    assert!(table.len() == 3 && table.iter().all(|line| line.len() == table[0].len()));
}
