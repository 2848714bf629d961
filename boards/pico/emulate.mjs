// Boots a UF2 file in rp2040js until the LED has changed three times, and writes its RTT log to
// standard output. Usage: node emulate.mjs DIRECTORY_WITH_NODE_MODULES FILE.uf2

import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { resolve } from 'node:path';

const [modules, file] = process.argv.slice(2);
const require = createRequire(resolve(modules, 'index.js'));
const { ConsoleLogger, GPIOPinState, LogLevel, Simulator } = require('rp2040js');
const { decodeBlock } = require('uf2');

const FLASH = 0x10000000;
const SECOND_STAGE = 0x20041f00;
const MOST_INSTRUCTIONS = 100e6;

const { rp2040: chip, clock } = new Simulator();
chip.logger = new ConsoleLogger(LogLevel.Error, true);
chip.onBreak = () => {
  throw new Error(`a breakpoint or an undefined instruction near 0x${chip.core.PC.toString(16)}`);
};

const image = readFileSync(file);
for (let at = 0; at < image.length; at += 512) {
  const { flashAddress, payload } = decodeBlock(new Uint8Array(image.subarray(at, at + 512)));
  chip.flash.set(payload, flashAddress - FLASH);
}

// The package has no boot ROM. Its last act is to copy the second stage to RAM and enter it.
chip.sram.set(chip.flash.subarray(0, 256), SECOND_STAGE - 0x20000000);
Object.assign(chip.core, { SP: SECOND_STAGE, LR: 0, PC: SECOND_STAGE });

let changes = 0;
chip.gpio[25].addListener((now, before) => {
  changes += now === GPIOPinState.High || before === GPIOPinState.High ? 1 : 0;
});
for (let step = 0; changes < 3 && step < MOST_INSTRUCTIONS; step++) {
  // A cycle takes 8 ns at 125 MHz.
  clock.tick(8 * chip.core.executeInstruction());
  if (chip.core.waiting) {
    // The emulator's SysTick does not end a sleep, so every alarm does.
    clock.tick(clock.nanosToNextAlarm);
    chip.core.waiting = false;
  }
}

// The first channel's buffer and its write position are at these offsets of the control block.
const ram = Buffer.from(chip.sram.buffer);
const block = ram.indexOf('SEGGER RTT');
if (block >= 0) {
  const buffer = ram.readUInt32LE(block + 28) - 0x20000000;
  process.stdout.write(ram.subarray(buffer, buffer + ram.readUInt32LE(block + 36)));
}
if (changes < 3) {
  throw new Error(`the LED changed ${changes} times; the core is at 0x${chip.core.PC.toString(16)}`);
}
