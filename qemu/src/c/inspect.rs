//! What the manual promises of the library's code, checked on all of it, not only on what a test runs.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};
use tempfile::NamedTempFile;

use super::{Abi, Variant, archive, declared};
use crate::process::capture;
use crate::setup::Tool;

/// The global symbols that an ELF file defines.
pub(super) fn defined(file: &object::File) -> BTreeSet<String> {
    let symbols = file.symbols().filter(|symbol| symbol.is_global() && !symbol.is_undefined());
    symbols.filter_map(|symbol| symbol.name().ok().map(String::from)).collect()
}

/// Whether an instruction, as `llvm-objdump` prints it, uses a floating-point or vector register,
/// AArch64's platform register, or the red zone below the stack pointer.
fn is_forbidden(abi: Abi, instruction: &str) -> bool {
    let text = instruction.split('<').next().unwrap_or_default().trim();
    let (mnemonic, operands) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let mut words = operands.split(|it: char| !it.is_ascii_alphanumeric());
    let is_register = |word: &str, banks: &[&str]| {
        banks.iter().any(|bank| word.strip_prefix(bank).is_some_and(|n| n.parse::<u8>().is_ok()))
    };
    match abi {
        Abi::X86_64 | Abi::I686 => {
            let below_the_stack = |it: &str| {
                it.trim_start().starts_with('-') && (it.contains("(%rsp)") || it.contains("(%esp)"))
            };
            mnemonic.starts_with('f')
                || words.any(|word| is_register(word, &["mm", "xmm", "ymm", "zmm"]))
                || (!mnemonic.starts_with("lea") && operands.split(", ").any(below_the_stack))
        }
        Abi::AArch64 => words.any(|word| {
            ["x18", "w18"].contains(&word)
                || is_register(word, &["b", "h", "s", "d", "q", "v", "z"])
        }),
        Abi::RiscV64 | Abi::RiscV64Lp64 => {
            words.any(|word| is_register(word, &["fa", "fs", "ft", "v"]))
        }
    }
}

/// Whether a completed flush is followed by the second one that Arm's erratum 4193800 asks for, at EL1 and
/// at EL2. QEMU does not need it, so no guest would miss it.
fn repeats_its_flush(instructions: &[&str]) -> bool {
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    ["tlbi vale1is, xzr", "tlbi vale2is, xzr"].iter().all(|second| {
        instructions.windows(2).any(|pair| words(pair[0]) == "dsb ish" && words(pair[1]) == *second)
    })
}

pub(super) fn check(abi: Abi) -> Result<()> {
    let bytes = archive::object(abi, Variant::Fast, &declared()?)?;
    let file = object::File::parse(&*bytes)?;
    let (declared, defined) = (declared()?, defined(&file));
    let odd: Vec<_> = declared.symmetric_difference(&defined).collect();
    ensure!(odd.is_empty(), "the header and the library disagree on {odd:?}");
    let needed: Vec<_> =
        file.symbols().filter(|it| it.is_undefined()).map(|it| it.name()).collect();
    ensure!(needed.is_empty(), "the library needs {needed:?}");
    for section in file.sections().filter(|section| section.size() > 0) {
        let name = section.name()?;
        let is_usual =
            name == ".bss" || [".text", ".rodata", ".data"].iter().any(|it| name.starts_with(it));
        let is_loaded = !matches!(section.kind(), SectionKind::Metadata | SectionKind::Other);
        ensure!(is_usual || !is_loaded, "a kernel's linker script would not place {name}");
    }

    let copy = NamedTempFile::new()?;
    fs::write(&copy, &bytes)?;
    let mut objdump = Tool::Objdump.command();
    objdump.args(["--disassemble", "--no-show-raw-insn", "--no-leading-addr"]).arg(copy.path());
    objdump.args((abi == Abi::RiscV64).then_some("--mattr=+m,+a,+c,+f,+d,+v"));
    let listing = capture(&mut objdump)?;
    let instructions: Vec<_> = listing.lines().filter(|it| it.starts_with([' ', '\t'])).collect();
    ensure!(instructions.len() > 5000, "the listing is too short:\n{listing}");
    let bad: Vec<_> = instructions.iter().filter(|it| is_forbidden(abi, it)).take(10).collect();
    ensure!(bad.is_empty(), "the library has {bad:?}");
    ensure!(abi != Abi::AArch64 || repeats_its_flush(&instructions), "a TLB flush is not repeated");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_registers_and_the_red_zone_are_noticed() {
        for (abi, forbidden, allowed) in [
            (Abi::X86_64, "\tmovups\t%xmm0, (%rdi)", "\tcallq\t0x5 <xmm0>"),
            (Abi::X86_64, "\tmovq\t%rax, -8(%rsp)", "\tmovq\t$-1, 8(%rsp)"),
            (Abi::AArch64, "\tstp\tq0, q1, [x0]", "\tb\t0xd0 <f+0xd0>"),
            (Abi::AArch64, "\tldr\tw18, [x0]", "\tldr\tx17, [x0, #0x18]"),
            (Abi::RiscV64, "\tfld\tfa5, 8(sp)", "\tfence\trw, w"),
        ] {
            assert!(is_forbidden(abi, forbidden) && !is_forbidden(abi, allowed), "{forbidden}");
        }
    }
}
