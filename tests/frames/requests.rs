//! What can be asked for, and where it lands.

use std::iter;

use framewright::{
    AllocError, Bytes, Capabilities, GIB, KIB, Lifetime, MIB, PhysAddr, PhysRange, map::Region,
};

use super::machine::*;

#[test]
fn absurd_requests_are_errors() {
    let machine = Machine::of_blocks(2);
    let one = machine.request(1);
    let mut absurd = vec![machine.request(0), machine.request(u64::MAX), machine.request_page(KIB)];
    absurd.extend([0, 3, 12288, 1 << 63].map(|bytes| one.align(bytes)));
    absurd.extend([0, 3, 2048, 1 << 63].map(|bytes| one.boundary(bytes)));
    absurd.extend([machine.request(5).boundary(16 * KIB), machine.request_page(3 * MIB)]);
    drop(machine.alloc());
    for request in absurd {
        assert_eq!(request.alloc().unwrap_err(), AllocError::BadRequest, "{request:?}");
    }
    for request in [
        machine.request(1 << (usize::BITS / 2 + 8)),
        one.align(1 << 52),
        one.below(0),
        one.below(at(512)),
    ] {
        assert!(matches!(request.alloc(), Err(AllocError::OutOfMemory { .. })), "{request:?}");
    }
    assert!(one.below(u64::MAX).align(1).boundary(4096).alloc().is_ok());
    machine.assert_all_free();
}

#[test]
fn a_refusal_gives_what_was_asked_what_is_free_and_the_largest_run() {
    let machine = Machine::of_blocks(2);
    let _wall = machine.claim(frames(900..910)).unwrap();
    let error = machine.request(700).alloc().unwrap_err();
    let AllocError::OutOfMemory { asked, free, largest_run, .. } = error else { panic!("{error}") };
    assert_eq!([asked, free, largest_run].map(|it| it.get()), [700, 1014, 626]);
    assert_eq!(
        error.to_string(),
        "out of memory: asked for 700 frames; 1014 are free, and the largest run is 626"
    );
}

#[test]
fn a_run_may_take_the_tail_of_one_block_whole_ones_and_the_head_of_another() {
    let machine = Machine::of_blocks(4);
    let _walls = [frames(512..1000), frames(2100..2560)].map(|range| machine.claim(range).unwrap());
    assert!(machine.request(1101).alloc().is_err());
    assert_eq!(machine.request(1100).alloc().unwrap().range(), frames(1000..2100));
    let _middle = machine.claim(frames(1030..2090)).unwrap();
    assert_eq!(machine.request(30).alloc().unwrap().range(), frames(1000..1030));
}

#[test]
fn low_zones_are_used_last_and_spanned_only_as_a_last_resort() {
    let machine: Machine =
        Machine::exact_with(&[usable(0..2048)], |it| it.bands(&[at(1024), at(256)]));
    let zones: Vec<_> = machine.zones().map(|zone| zone.range).collect();
    assert_eq!(zones, [frames(1024..2048), frames(256..1024), frames(0..256)]);
    let band = |address: PhysAddr| zones.iter().position(|zone| zone.start() <= address);
    let mut all = machine.take_all();
    assert!(all.is_sorted_by_key(|frame| band(frame.start())));
    // Scarce frames that were freed last are still not reused first.
    all.drain(..5);
    all.truncate(2000);
    assert_eq!(band(machine.alloc().unwrap().start()), Some(0));
    all.clear();
    assert_eq!(machine.request(1024).alloc().unwrap().range(), frames(1024..2048));
    assert_eq!(machine.request(2000).alloc().unwrap().start(), at(0));
    assert_eq!(machine.count_pages(2 * MIB), 4);
    machine.assert_all_free();
}

#[test]
fn dma_requests_fail_rather_than_use_a_bank_that_devices_cannot_reach() {
    let banks = [usable(0..32).with_capabilities(Capabilities::FAST), usable(32..40)];
    let machine: Machine = Machine::exact(&banks);
    machine.ram.fill(frames(0..40), 0xff);
    assert!(machine.alloc().unwrap().start() < at(32) && machine.request(33).alloc().is_err());
    let buffers: Vec<_> = iter::from_fn(|| machine.request(1).alloc_dma().ok()).collect();
    assert_eq!((buffers.len(), machine.free_frames()), (8, 32));
    for buffer in &buffers {
        assert!(buffer.start() >= at(32) && buffer.as_ptr().len() == 4096);
        assert_eq!(Some(buffer.as_ptr().cast()), machine.to_virt(buffer.start()));
    }
    assert!(machine.ram.bytes(frames(32..40)).iter().all(|&byte| byte == 0));
}

#[test]
#[cfg_attr(miri, ignore = "too large")]
fn any_ceiling_is_kept_and_all_below_it_can_be_had() {
    let machine: Machine = Machine::exact(&[Region::usable(PhysRange::at(0, 4 * GIB))]);
    let ceiling = PhysAddr::from(GIB + Bytes::new(5000));
    drop(machine.alloc());
    let mut below = Vec::new();
    for frames in [512, 1] {
        below.extend(iter::from_fn(|| {
            machine.request(frames).anywhere().below(ceiling).alloc().ok()
        }));
    }
    assert!(below.iter().all(|run| run.range().end() <= ceiling));
    assert_eq!(machine.stats().used.get(), GIB.get() / FRAME + 1);
}

#[test]
#[cfg_attr(miri, ignore = "too large")]
fn small_requests_break_no_giant_page_while_there_is_other_room() {
    let machine: Machine =
        Machine::exact(&[Region::usable(PhysRange::new(5 * GIB - 8 * MIB, 7 * GIB))]);
    let _small = (machine.alloc().unwrap(), machine.request(1024).alloc().unwrap());
    assert_eq!(machine.count_pages(GIB), 2);
}

#[test]
fn lifetimes_get_blocks_of_their_own_until_there_is_no_other() {
    let machine = Machine::of_blocks(3);
    let lifetimes = [Lifetime::Unmovable, Lifetime::Reclaimable, Lifetime::Movable];
    let take =
        |i: u64| machine.request(1 + i % 2).lifetime(lifetimes[i as usize % 3]).alloc().unwrap();
    let held: Vec<_> = (0..300).map(take).collect();
    for (i, run) in held.iter().enumerate() {
        let block = machine.blocks().find(|block| run.start() < block.range.end()).unwrap();
        assert_eq!(block.lifetime, Some(lifetimes[i % 3]));
    }
    machine.drain();
    assert!(
        lifetimes.iter().all(|&lifetime| machine.fragmentation().blocks(lifetime) == [0, 1, 0, 0])
    );
    assert_eq!(machine.take_all().len(), 3 * 512 - 450);
}

#[test]
fn the_fullest_block_is_used_first() {
    let machine = Machine::of_blocks(3);
    let _held =
        [512..600, 1024..1430, 1536..1800].map(|range| machine.claim(frames(range)).unwrap());
    assert_eq!(machine.request(10).alloc().unwrap().start(), at(1430));
    assert_eq!(machine.request(120).alloc().unwrap().start(), at(1800));
    assert!((at(1430)..at(1536)).contains(&machine.alloc().unwrap().start()));
}

#[test]
fn a_batch_is_served_whole_or_not_at_all() {
    let machine = Machine::of_blocks(2);
    for (length, most) in [(1, 1024), (3, 341)] {
        let mut batch = vec![PhysAddr::default(); most + 1];
        assert!(machine.request(length).alloc_batch(&mut batch).is_err());
        machine.assert_all_free();
        batch.truncate(most - 5);
        machine.request(length).alloc_batch(&mut batch).unwrap();
        assert_eq!(machine.stats().used.get(), batch.len() as u64 * length);
        batch.into_iter().for_each(|start| machine.give(start, length));
    }
    machine.assert_all_free();
}

#[test]
fn runs_split_anywhere_and_merge_only_with_a_neighbour() {
    let (machine, other) = (Machine::of_blocks(3), Machine::of_blocks(3));
    for cut in [1, 511, 512, 513, 1024, 1535] {
        let whole = machine.request(1536).alloc().unwrap();
        let (head, tail) = whole.split(0).unwrap_err().split(1536).unwrap_err().split(cut).unwrap();
        assert_eq!((head.range(), tail.range()), (frames(512..512 + cut), frames(512 + cut..2048)));
        machine.validate().unwrap();
        let (head, _) = head.merge(other.claim(tail.range()).unwrap()).unwrap_err();
        let (head, tail) = tail.merge(head).unwrap().split(cut).unwrap();
        drop(head);
        assert_eq!(machine.request(cut).alloc().unwrap().start(), at(512));
        drop(tail);
        machine.assert_all_free();
    }
    let [a, b] = [600..601, 602..603].map(|range| machine.claim(frames(range)).unwrap());
    assert!(a.merge(b).is_err());
}

#[test]
fn the_totals_add_up_and_print() {
    let machine: Machine = Machine::exact(&[usable(100..300), usable(310..2048)]);
    machine.set_huge_reserve(2 * MIB, 1).unwrap();
    let _held = (machine.alloc().unwrap(), machine.request(512).alloc().unwrap());
    let stats = machine.stats();
    assert_eq!(
        [stats.total, stats.used, stats.huge_reserve, stats.free].map(|it| it.get()),
        [1938, 513, 512, 913]
    );
    assert!(stats.cached.get() > 0 && stats.cached < stats.cache_capacity);
    assert_eq!(
        machine.zones().map(|zone| zone.free.get()).sum::<u64>(),
        (stats.free - stats.cached).get()
    );
    assert_eq!(
        machine.blocks().map(|block| block.free.get()).sum::<u64>(),
        (stats.free - stats.cached).get()
    );
    assert_eq!(machine.blocks().map(|block| block.frames.get()).sum::<u64>(), 1938);
    assert!(stats.to_string().starts_with("1938 frames: 513 used, 913 free ("));
    assert!(
        machine.fragmentation().to_string().starts_with("1 huge pages free, 1 after compaction")
    );
}

#[test]
fn a_short_run_that_was_freed_serves_the_next_request_that_it_suits() {
    let machine = Machine::of_blocks(82);
    let cached = || machine.stats().cached.get();
    let take = |_| machine.request(3).alloc_raw().unwrap();
    let runs: Vec<_> = (0..6).map(take).collect();
    let claimed = cached();
    runs.iter().for_each(|&run| machine.give(run, 3));
    assert_eq!(
        (cached(), machine.try_free(runs[4], 3)),
        (claimed + 18, Err(framewright::MisuseKind::Double))
    );
    assert_eq!((take(0), reports().len()), (runs[5], 1));
    let three = machine.request(3);
    let misaligned = 2 << runs[4].get().trailing_zeros();
    let unsuited =
        [three.align(misaligned), three.below(runs[4]), three.lifetime(Lifetime::Movable)];
    let others = unsuited.map(|request| request.alloc());
    assert!(others.iter().flatten().all(|run| run.start() != runs[4]));
    machine.ram.fill(PhysRange::at(runs[4], 12288), 0xff);
    assert_eq!(three.zeroed().alloc_raw(), Ok(runs[4]));
    assert_eq!(machine.ram.bytes(PhysRange::at(runs[4], 12288)), [0; 12288]);
    machine.validate().unwrap();
    machine.tick();
    assert_eq!(cached(), 0);
}

#[test]
fn the_largest_run_of_a_hopeless_request_counts_cached_frames() {
    let machine = Machine::of_blocks(2);
    drop(machine.alloc());
    let error = machine.request(2000).alloc().unwrap_err();
    let AllocError::OutOfMemory { largest_run, .. } = error else { panic!("{error}") };
    assert_eq!(largest_run.get(), 1024);
}
