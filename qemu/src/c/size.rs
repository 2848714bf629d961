//! `cargo qemu c-size`: how much of the library a kernel links, by what it calls.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::Args;
use object::{Object, ObjectSection, SectionKind};

use super::{Abi, Variant, archive, declared};

const FRAMES: [&str; 5] =
    ["fw_set_hooks", "fw_frame_alloc", "fw_frame_free", "fw_run_alloc", "fw_run_free"];
const HEAP: [&str; 4] = ["fw_init", "fw_malloc", "fw_realloc", "fw_free"];

/// The bytes of each kind in a link.
struct Size {
    code: u64,
    data: u64,
    bss: u64,
}

/// Those of start-up and frames, of those with the heap, and of every function.
fn measure(abi: Abi, variant: Variant) -> Result<[Size; 3]> {
    let with = |more: &[&str]| FRAMES.iter().chain(more).map(|it| it.to_string()).collect();
    let size = |functions: BTreeSet<String>| -> Result<Size> {
        let bytes = archive::object(abi, variant, &functions)?;
        let file = object::File::parse(&*bytes)?;
        let sum = |kinds: &[_]| {
            file.sections().filter(|it| kinds.contains(&it.kind())).map(|it| it.size()).sum()
        };
        use SectionKind::*;
        Ok(Size {
            code: sum(&[Text]),
            data: sum(&[ReadOnlyData, ReadOnlyString, Data]),
            bss: sum(&[UninitializedData]),
        })
    };
    Ok([size(with(&["fw_init_frames"]))?, size(with(&HEAP))?, size(declared()?)?])
}

#[derive(Args)]
pub struct Sizes {
    /// The kernel's architecture
    #[arg(default_value = "x86_64")]
    target: Abi,
}

impl Sizes {
    pub fn print(&self) -> Result<()> {
        println!("{:<30}{:>9}{:>9}{:>9}", "bytes", "code", "data", ".bss");
        for (flag, variant) in
            [("", Variant::Fast), (", --small", Variant::Small), (", --tiny", Variant::Tiny)]
        {
            let names = ["start-up and frames", "with the heap", "every function"];
            for (name, Size { code, data, bss }) in
                names.into_iter().zip(measure(self.target, variant)?)
            {
                println!("{:<30}{code:>9}{data:>9}{bss:>9}", format!("{name}{flag}"));
            }
        }
        Ok(())
    }
}

/// The tiny library on x86-64.
pub(super) fn check() -> Result<()> {
    let [frames, heap, all] = measure(Abi::X86_64, Variant::Tiny)?.map(|it| it.code);
    ensure!(0 < frames && frames < heap && heap < all, "the sizes are {frames}, {heap} and {all}");
    ensure!(frames <= 64 << 10, "start-up and frames take {frames} bytes of code");
    ensure!(heap <= 100 << 10, "with the heap they take {heap} bytes of code");
    Ok(())
}
