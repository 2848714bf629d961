//! `validate` notices each kind of damage to the records, and names it.

use core::mem::forget;
use std::string::ToString;
use std::vec;

use super::meta::{Block, Counts, Kind, Lifetime, Record, Section, State, Tag};
use super::zone::Pool;
use super::{Config, Frames};
use crate::PhysRange;
use crate::base::extent::{Extent, Frame};
use crate::map::Region;
use crate::platform::{Hosted, Local};

/// Holds 512..520 and 600, so its free extents are 80 and 423 frames long.
const SPLIT: u64 = 512;
/// A free run of five blocks, whose anchor is the middle one. The last has been split once.
const FIRST_FREE: u64 = 1024;
const ANCHOR: u64 = 2048;
const LAST_FREE: u64 = 3072;
/// The two blocks of one held run. A free block follows.
const HELD: u64 = 3584;
const HELD_TOO: u64 = 4096;

struct Victim<'a, 'pool> {
    pool: &'a mut Pool<'pool>,
    section: &'a Section,
    counts: &'a Counts,
}

impl Victim<'_, '_> {
    fn block(&mut self, frame: u64) -> &mut Block {
        let block = self.pool.blocks().at(self.section, Frame(frame));
        self.pool.blocks().get(block)
    }

    /// Puts a block on a list, or takes it off, and tells nobody.
    fn relink(&mut self, list: usize, frame: u64, push: bool) {
        let blocks = self.pool.blocks();
        let block = blocks.at(self.section, Frame(frame));
        if push { blocks.push(list, block) } else { blocks.remove(list, block) }
    }

    fn set(&self, frame: u64, record: Record) {
        self.section.descriptor(Frame(frame)).unwrap().set(record);
    }

    fn record(&mut self, frame: u64, state: State, frames: u64) {
        self.pool.record(self.section, Frame(frame), Record::single(state), frames);
    }
}

const MOVABLE: Record = Record::single(State::Movable);
const TAGGED: Record = Record::tagged(Tag::new(0));

#[track_caller]
fn assert_named(finding: &str, damages: &[fn(&mut Victim<'_, '_>)]) {
    let range = |start: u64, end: u64| PhysRange::new(start * 4096, end * 4096);
    for (index, damage) in damages.iter().enumerate() {
        let (mut metadata, frames) = (vec![0u8; 1 << 16], Frames::<Local<Hosted>>::new());
        let config = Config::at_offset(0).mapped_below(0).metadata(&raw mut metadata[..]);
        // SAFETY: no frame is mapped, and the metadata outlives the allocator.
        unsafe { frames.init(&mut [Region::usable(range(512, 5120))], config) }.unwrap();
        for (start, end) in [(512, 520), (600, 601), (HELD, HELD + 1024)] {
            forget(frames.claim(range(start, end)).unwrap());
        }
        drop(frames.claim(range(LAST_FREE, LAST_FREE + 2)).unwrap());
        frames.drain();
        frames.validate().unwrap();

        let section = frames.zones_ref().section_at(Frame(512)).unwrap();
        let zone = frames.zones_ref().zone_of(section);
        zone.with_pool(|pool| damage(&mut Victim { pool, section, counts: zone.counts() }));
        let found = frames.validate().map_err(|it| it.to_string());
        assert!(found.as_ref().is_err_and(|it| it.contains(finding)), "damage {index}: {found:?}");
    }
}

#[test]
fn damage_to_a_split_block_is_found() {
    assert_named("free count", &[|it| it.block(SPLIT).free -= 1]);
    assert_named(
        "extents are misjudged",
        &[
            |it| it.block(SPLIT).others = 79,
            |it| it.block(SPLIT).known_length += 1,
            |it| it.block(SPLIT).known_length -= 1,
            |it| (it.block(SPLIT).known_start, it.block(SPLIT).others) = (600, 423),
        ],
    );
    assert_named("wrong bin", &[|it| it.block(SPLIT).bin -= 1]);
    assert_named(
        "list of split blocks",
        &[
            |it| it.block(SPLIT).lifetime = Lifetime::Movable,
            |it| {
                it.relink(30, SPLIT, false);
                it.relink(29, SPLIT, true);
            },
        ],
    );
}

#[test]
fn damage_to_the_free_list_is_found() {
    assert_named(
        "tags are wrong",
        &[
            |it| it.block(FIRST_FREE).length += 1,
            |it| it.block(ANCHOR).length += 1,
            |it| it.block(LAST_FREE).length += 1,
            |it| it.block(FIRST_FREE).bin += 1,
        ],
    );
    assert_named(
        "free list is damaged",
        &[|it| {
            it.relink(96 + 5, FIRST_FREE, false);
            it.relink(96 + 4, FIRST_FREE, true);
        }],
    );
    assert_named(
        "a list of blocks is damaged",
        &[
            |it| it.relink(30, HELD, true),
            |it| it.relink(30, SPLIT, false),
            |it| it.relink(96 + 5, LAST_FREE, true),
        ],
    );
}

#[test]
fn a_wrong_count_is_found() {
    assert_named(
        "zone's counts",
        &[
            |it| it.counts.free.add(1),
            |it| it.counts.purged.add(512),
            |it| it.pool.change_kinds(it.section, Frame(4608).block(), |_| Kind::ABSENT),
        ],
    );
    assert_named("total is miscounted", &[|it| it.counts.total.add(1)]);
    assert_named("reserve is miscounted", &[|it| it.record(HELD, State::Reserve, 1024)]);
}

#[test]
fn a_frame_in_two_places_or_in_none_is_found() {
    assert_named(
        "two places",
        &[
            |it| it.set(700, MOVABLE),
            |it| it.set(515, MOVABLE),
            |it| it.set(700, TAGGED),
            |it| it.record(512, State::Unmovable, 9),
        ],
    );
    assert_named(
        "is lost",
        &[
            |it| it.set(600, Record::NONE),
            |it| {
                _ = it.pool.alloc_exact(it.section, Extent::at(Frame(520), 1), Lifetime::Unmovable)
            },
        ],
    );
    assert_named("a frame's record", &[|it| it.set(3100, MOVABLE), |it| it.set(3100, TAGGED)]);
}

#[test]
fn a_cached_frame_cannot_stand_in_for_a_lost_one() {
    let (mut metadata, frames) = (vec![0u8; 1 << 17], Frames::<Local<Hosted>>::new());
    let config = Config::at_offset(0).mapped_below(0).metadata(&raw mut metadata[..]);
    let map = &mut [Region::usable(PhysRange::new(512 * 4096, 2048 * 4096))];
    // SAFETY: no frame is mapped, and the metadata outlives the allocator.
    unsafe { frames.init(map, config) }.unwrap();
    let [held, cached] = [(); 2].map(|()| frames.alloc().unwrap());
    let [lost, found] = [held.into_raw(), cached.start()].map(|it| Frame(it.get() / 4096));
    drop(cached);
    frames.validate().unwrap();

    let section = frames.zones_ref().section_at(lost).unwrap();
    section.descriptor(found).unwrap().set(section.record(lost));
    section.descriptor(lost).unwrap().set(Record::NONE);
    assert!(frames.validate().unwrap_err().to_string().contains("is lost"));
}

#[test]
fn damage_to_a_held_run_is_found() {
    assert_named(
        "belongs to no run",
        &[
            |it| it.record(HELD, State::Unmovable, 512),
            |it| it.record(HELD, State::Unmovable, 1000),
            |it| it.record(HELD, State::None, 1024),
        ],
    );
    assert_named(
        "not its own",
        &[
            |it| it.record(HELD, State::Unmovable, 1025),
            |it| it.record(HELD_TOO, State::Unmovable, 512),
        ],
    );
    assert_named("record is damaged", &[|it| it.set(513, Record::length(0))]);
}
