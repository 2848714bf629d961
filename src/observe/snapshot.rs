//! A profile's figures as plain values and as a table.
//!
//! Nothing here allocates, fails or takes a lock, so all of it may run in an interrupt handler.
#![forbid(unsafe_code)]

use core::fmt;

use super::Site;

/// One site's live memory, or the change in it. That is why the figures have a sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Who answers for it.
    pub site: Site,
    /// Bytes as they were requested; an estimate under sampling.
    pub bytes: isize,
    /// Blocks in the table; under sampling, only the sampled ones.
    pub blocks: isize,
}

impl Usage {
    pub(super) const NONE: Self = Self { site: Site::Untagged, bytes: 0, blocks: 0 };
}

/// Live memory by site at one moment. `Display` and `defmt::Format` give a table.
///
/// It has room for the sites of `MOMENTS` moments, which is 2 only in a [`Difference`].
#[derive(Clone)]
pub struct Snapshot<const SITES: usize, const MOMENTS: usize = 1> {
    pub(super) entries: [[Usage; SITES]; MOMENTS],
    len: usize,
    pub(super) missed: u64,
}

/// The change between two snapshots. It has twice the room, since they may have no site in common.
pub type Difference<const SITES: usize> = Snapshot<SITES, 2>;

impl<const SITES: usize, const MOMENTS: usize> Snapshot<SITES, MOMENTS> {
    pub(super) const EMPTY: Self =
        Self { entries: [[Usage::NONE; SITES]; MOMENTS], len: 0, missed: 0 };

    /// Moves the entries that say something to the front, most bytes first, and counts them. An
    /// insertion sort, because `core`'s takes kilobytes of flash.
    pub(super) fn rank(&mut self) {
        let entries = self.entries.as_flattened_mut();
        self.len = 0;
        for index in 0..entries.len() {
            let usage = entries[index];
            if usage.bytes != 0 || usage.blocks != 0 {
                let mut place = self.len;
                while place > 0 && entries[place - 1].bytes < usage.bytes {
                    entries[place] = entries[place - 1];
                    place -= 1;
                }
                entries[place] = usage;
                self.len += 1;
            }
        }
    }

    /// The sites that hold memory, most bytes first; of a difference, those that changed, most growth
    /// first. Takes constant time in any context.
    #[must_use]
    pub fn sites(&self) -> &[Usage] {
        &self.entries.as_flattened()[..self.len]
    }

    /// How many blocks have found the table full so far, or between the two snapshots of a difference.
    /// Unless it is zero, the figures may be too low. Takes constant time in any context.
    #[must_use]
    pub fn missed(&self) -> u64 {
        self.missed
    }
}

impl<const SITES: usize> Snapshot<SITES> {
    /// What has changed since `earlier`. Takes O(`SITES`²) in any context.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Difference<SITES> {
        let missed = self.missed.saturating_sub(earlier.missed);
        let mut difference = Difference { missed, ..Difference::EMPTY };
        let [present, gone] = &mut difference.entries;
        let present = &mut present[..self.len];
        present.copy_from_slice(self.sites());
        for (before, gone) in earlier.sites().iter().zip(gone) {
            let change = present.iter_mut().find(|now| now.site == before.site).unwrap_or(gone);
            change.site = before.site;
            change.bytes = change.bytes.wrapping_sub(before.bytes);
            change.blocks -= before.blocks;
        }
        difference.rank();
        difference
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>10} {:>7}  {}", self.bytes, self.blocks, self.site)
    }
}

#[cfg(feature = "defmt-1")]
impl defmt::Format for Usage {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{=i64}\t{=i64}\t{}", self.bytes as i64, self.blocks as i64, self.site);
    }
}

impl<const SITES: usize, const MOMENTS: usize> fmt::Debug for Snapshot<SITES, MOMENTS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Snapshot");
        fields.field("sites", &self.sites()).field("missed", &self.missed).finish()
    }
}

impl<const SITES: usize, const MOMENTS: usize> fmt::Display for Snapshot<SITES, MOMENTS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("     bytes  blocks  site")?;
        self.sites().iter().try_for_each(|usage| write!(f, "\n{usage}"))?;
        if self.missed > 0 {
            write!(f, "\nthe table was full for {} blocks: enlarge it, or sample", self.missed)?;
        }
        Ok(())
    }
}

#[cfg(feature = "defmt-1")]
impl<const SITES: usize, const MOMENTS: usize> defmt::Format for Snapshot<SITES, MOMENTS> {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "bytes\tblocks\tsite");
        self.sites().iter().for_each(|usage| defmt::write!(f, "\n{}", usage));
        if let missed @ 1.. = self.missed {
            defmt::write!(
                f,
                "\nthe table was full for {=u64} blocks: enlarge it, or sample",
                missed
            );
        }
    }
}
