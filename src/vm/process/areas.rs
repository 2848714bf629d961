//! The areas of a process: what each range of its addresses allows, and where its pages come from.
//!
//! Neighbours that are alike are one area. A change first takes the records that it needs, and then cannot fail.
#![forbid(unsafe_code)]

use core::convert::Infallible;
use core::num::NonZero;
use core::ops::Range;

use super::counted::{Ranges, Spare};
use super::object::Viewed;
use crate::paging::{Mmu, Rights};
use crate::vm::VmError;
use crate::vm::tables::virt;

/// An area's part of a memory object.
pub(super) struct View<P: Mmu> {
    pub(super) object: Viewed<P>,
    /// An address plus this, wrapping, is an offset in the object. So the parts of an area are alike.
    pub(super) bias: u64,
    pub(super) is_shared: bool,
}

pub(super) struct Area<P: Mmu> {
    pub(super) rights: Rights,
    /// `None` for private memory that starts as zeroes.
    pub(super) view: Option<View<P>>,
}

/// Areas are alike if these are equal.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    pub(super) rights: Rights,
    view: Option<(NonZero<usize>, u64, bool)>,
}

impl<P: Mmu> Area<P> {
    pub(super) fn is_shared(&self) -> bool {
        self.view.as_ref().is_some_and(|it| it.is_shared)
    }

    pub(super) fn may_have(&self, rights: Rights) -> bool {
        self.view.as_ref().is_none_or(|it| it.object.allows(rights, it.is_shared))
    }

    #[inline]
    pub(super) fn is_reachable(&self) -> bool {
        self.view.as_ref().is_none_or(|it| it.object.is_reachable())
    }

    #[inline]
    pub(super) fn key(&self) -> Key {
        let view = self.view.as_ref().map(|it| (it.object.as_ptr().addr(), it.bias, it.is_shared));
        Key { rights: self.rights, view }
    }
}

impl<P: Mmu> Clone for Area<P> {
    fn clone(&self) -> Self {
        let view = self.view.as_ref().map(|it| View { object: it.object.clone(), ..*it });
        Self { rights: self.rights, view }
    }
}

pub(super) type Areas<P> = Ranges<Area<P>, P>;

/// The records for one change.
pub(super) struct Prepared<P: Mmu>([Option<Spare<Area<P>, P>>; 2]);

impl<P: Mmu> Areas<P> {
    /// The area that holds both `address` and the byte before it.
    fn across(&mut self, address: usize) -> Option<(Range<usize>, &mut Area<P>)> {
        self.get(address).filter(|(range, _)| range.start < address)
    }

    /// Checks that every address of `range` has an area, and that `check` accepts them all.
    pub(super) fn cover(
        &mut self,
        range: Range<usize>,
        check: impl Fn(&Area<P>) -> bool,
    ) -> Result<(), VmError> {
        let mut next = range.start;
        while next < range.end {
            let (found, area) = self.get(next).ok_or(VmError::NotMapped(virt(next)))?;
            next = check(area).then_some(found.end).ok_or(VmError::Forbidden)?;
        }
        Ok(())
    }

    /// Refuses to grow past `limit` by `added` areas, once those that lie wholly in `gone` have left.
    fn make_room(&mut self, added: usize, gone: Range<usize>, limit: usize) -> Result<(), VmError> {
        let mut excess = (self.count() + added).saturating_sub(limit).min(added);
        let _ = self.try_each(if excess > 0 { gone.clone() } else { 0..0 }, |it, _| {
            excess -= usize::from(gone.start <= it.start && it.end <= gone.end);
            (excess > 0).then_some(()).ok_or(())
        });
        (excess == 0).then_some(()).ok_or(VmError::TooManyAreas)
    }

    /// Whether `area`, at `range`, would become one with the area on that side of it.
    fn joins(&mut self, range: &Range<usize>, area: &Area<P>) -> bool {
        let beside = [range.start.wrapping_sub(1), range.end];
        beside
            .into_iter()
            .any(|it| self.get(it).is_some_and(|(_, other)| other.key() == area.key()))
    }

    /// Prepares to [`replace`](Self::replace) what is in `range` by `new`.
    pub(super) fn prepare_to_replace(
        &mut self,
        range: Range<usize>,
        new: Option<Area<P>>,
        limit: usize,
    ) -> Result<Prepared<P>, VmError> {
        let around =
            self.across(range.start).filter(|it| it.0.end > range.end).map(|it| it.1.clone());
        let is_new = new.as_ref().is_some_and(|it| !self.joins(&range, it));
        self.make_room(usize::from(around.is_some()) + usize::from(is_new), range, limit)?;
        let spare = |area: Option<_>| area.map(|it| self.spare(it)).transpose();
        Ok(Prepared([spare(around)?, spare(new)?]))
    }

    /// Returns the areas that have gone. Dropping those may end a memory object.
    pub(super) fn replace(&mut self, range: Range<usize>, prepared: Prepared<P>) -> Self {
        let (Prepared([around, new]), mut gone) = (prepared, self.empty());
        self.split(range.end, around);
        while let Some((found, _)) = self.first_in(range.clone())
            && let Some(node) = self.remove(found.start)
        {
            match [found.start..range.start, range.end..found.end]
                .into_iter()
                .find(|it| !it.is_empty())
            {
                Some(rest) => self.insert(node, rest),
                None => gone.insert(node, found),
            }
        }
        if let Some(new) = new {
            self.insert(new, range.clone());
            self.merge(range.start);
            self.merge(range.end);
        }
        gone
    }

    /// Prepares to [`protect`](Self::protect) `range`.
    pub(super) fn prepare_to_protect(
        &mut self,
        range: Range<usize>,
        rights: Rights,
        limit: usize,
    ) -> Result<Prepared<P>, VmError> {
        self.cover(range.clone(), |it| it.may_have(rights))?;
        let [lower, upper] = [range.start, range.end]
            .map(|end| self.across(end).filter(|it| it.1.rights != rights).map(|it| it.1.clone()));
        self.make_room(lower.iter().chain(&upper).count(), 0..0, limit)?;
        let spare = |area: Option<_>| area.map(|it| self.spare(it)).transpose();
        Ok(Prepared([spare(lower)?, spare(upper)?]))
    }

    pub(super) fn protect(&mut self, range: Range<usize>, rights: Rights, prepared: Prepared<P>) {
        let Prepared([lower, upper]) = prepared;
        self.split(range.start, lower);
        self.split(range.end, upper);
        let mut next = range.start;
        while next < range.end
            && let Some((found, area)) = self.get(next)
        {
            (area.rights, next) = (rights, found.end);
            self.merge(found.start);
        }
        self.merge(range.end);
    }

    /// Gives the part of an area from `address` on to `copy`, if there is one.
    fn split(&mut self, address: usize, copy: Option<Spare<Area<P>, P>>) {
        if let Some(copy) = copy
            && let Some(node) = self.remove(address)
        {
            let whole = node.range.clone();
            self.insert(node, whole.start..address);
            self.insert(copy, address..whole.end);
        }
    }

    /// Makes one of the areas that meet at `address`, if they are alike.
    fn merge(&mut self, address: usize) {
        let upper =
            self.get(address).filter(|it| it.0.start == address).map(|(it, area)| (it, area.key()));
        if let Some((upper, key)) = upper
            && self.get(address.wrapping_sub(1)).is_some_and(|(_, lower)| lower.key() == key)
            && let Some(lower) = self.remove(address - 1)
        {
            self.remove(address);
            let start = lower.range.start;
            self.insert(lower, start..upper.end);
        }
    }

    pub(super) fn each(&mut self, mut visit: impl FnMut(Range<usize>, &mut Area<P>)) {
        let Ok(()) = self.try_each::<Infallible>(self.bounds(), |range, area| {
            visit(range, area);
            Ok(())
        });
    }

    /// The highest free range of `size` bytes, which starts at a multiple of `align` if there is room for that.
    pub(super) fn find_place(&self, size: usize, align: usize) -> Option<usize> {
        let padded = size.checked_add(align - P::FRAME_SIZE).filter(|_| size >= align);
        let aligned =
            padded.and_then(|it| self.last_gap(it)).map(|end| (end - size) & !(align - 1));
        aligned.or_else(|| Some(self.last_gap(size)? - size))
    }
}
