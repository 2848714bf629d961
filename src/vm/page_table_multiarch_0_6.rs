//! The RISC-V page tables of the `page_table_multiarch` crate, version 0.6.

use page_table_multiarch::{GenericPTE, MappingFlags, PageTable64, PagingHandler, PagingMetaData};

use super::page_tables::Walkable;
use super::walker::{Reach, Walker};
use crate::PhysAddr;
use crate::paging::Format;

/// The handler is asked only for `phys_to_virt`.
impl<M, E, H> Walkable for PageTable64<M, E, H>
where
    M: PagingMetaData + 'static,
    E: GenericPTE + 'static,
    H: PagingHandler + Send + 'static,
{
    /// With the memory types that the crate's entries have, which depend on its features.
    fn format(&self) -> Format {
        let bits = |flags| E::new_page(0.into(), flags, false).bits() as u64 & !((1 << 54) - 1);
        let [normal, device] =
            [MappingFlags::READ, MappingFlags::READ | MappingFlags::DEVICE].map(bits);
        let format = if M::LEVELS == 3 { Format::SV39 } else { Format::SV48 };
        format.with_type_bits([normal, device, device, device])
    }

    fn walk<R>(&mut self, work: impl FnOnce(Walker<'_>) -> R) -> R {
        let reach = |table: PhysAddr| H::phys_to_virt(table.to_usize().into()).as_mut_ptr();
        let (format, root) = (self.format(), H::phys_to_virt(self.root_paddr()).as_mut_ptr());
        // SAFETY: the handler reaches every table, and all are borrowed.
        work(unsafe { Walker::new(&format, root, Reach::Through(&reach)) })
    }
}
