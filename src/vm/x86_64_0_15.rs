//! The page tables of the `x86_64` crate, version 0.15. `EFER.NXE` must be set.

use core::ptr;

use x86_64::structures::paging::mapper::PageTableFrameMapping;
use x86_64::structures::paging::{MappedPageTable, OffsetPageTable, PhysFrame};

use super::page_tables::Walkable;
use super::walker::{Reach, Walker};
use crate::PhysAddr;
use crate::paging::{Format, four_levels};

impl Walkable for OffsetPageTable<'static> {
    fn format(&self) -> Format {
        four_levels()
    }

    fn walk<R>(&mut self, work: impl FnOnce(Walker<'_>) -> R) -> R {
        let (format, reach) = (self.format(), Reach::DirectMap(self.phys_offset().as_mut_ptr()));
        let root = ptr::from_mut(self.level_4_table_mut()).cast();
        // SAFETY: such a mapper reaches every table, as its `new` demands, and it is borrowed exclusively.
        work(unsafe { Walker::new(&format, root, reach) })
    }
}

impl<M: PageTableFrameMapping + Send + 'static> Walkable for MappedPageTable<'static, M> {
    fn format(&self) -> Format {
        four_levels()
    }

    fn walk<R>(&mut self, work: impl FnOnce(Walker<'_>) -> R) -> R {
        let (format, root) = (self.format(), ptr::from_mut(self.level_4_table_mut()).cast());
        let reach = |table: PhysAddr| {
            let frame = PhysFrame::containing_address(x86_64::PhysAddr::new_truncate(table.get()));
            self.page_table_frame_mapping().frame_to_pointer(frame).cast()
        };
        // SAFETY: such a mapper reaches every table, as its `new` demands, and it is borrowed exclusively.
        work(unsafe { Walker::new(&format, root, Reach::Through(&reach)) })
    }
}
