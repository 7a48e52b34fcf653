//! A small eBPF assembler (RFC 9669), with labels.

use std::os::fd::AsRawFd;

use zerocopy::{Immutable, IntoBytes};

use super::Map;

/// `R0` holds results, `R1` to `R5` arguments; `R6` to `R9` survive calls.
#[derive(Clone, Copy)]
pub(crate) enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R6 = 6,
    R7,
    R8,
    R9,
    /// The read-only top of the stack.
    Stack,
}

/// A register, or a constant that is sign-extended to 64 bits.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

/// The width of a memory access.
#[derive(Clone, Copy)]
pub(crate) enum Width {
    U8 = 0x10,
    U16 = 0x08,
    U32 = 0x00,
    U64 = 0x18,
}

/// A 64-bit operation.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Add = 0x00,
    Subtract = 0x10,
    And = 0x50,
    ShiftLeft = 0x60,
    Move = 0xb0,
}

/// An unsigned comparison.
#[derive(Clone, Copy)]
pub(crate) enum Condition {
    Equal = 0x10,
    AnyBitOf = 0x40,
    NotEqual = 0x50,
    Below = 0xa0,
}

/// A kernel function, by its number in `enum bpf_func_id`.
#[derive(Clone, Copy)]
pub(crate) enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    MonotonicNanos = 5,
    SkbLoadBytes = 26,
    XdpAdjustHead = 44,
    RedirectMap = 51,
    XdpLoadBytes = 189,
    XdpStoreBytes = 190,
    TaiNanos = 208,
}

/// A place to jump to.
#[derive(Clone, Copy)]
pub(crate) struct Label(usize);

/// `struct bpf_insn`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    constant: i32,
}

const LOAD_WIDE_CONSTANT: u8 = 0x18;
const LOAD: u8 = 0x61;
const STORE_CONSTANT: u8 = 0x62;
const STORE_REGISTER: u8 = 0x63;
const ATOMIC: u8 = 0xc3;
const ARITHMETIC: u8 = 0x07;
const JUMP: u8 = 0x05;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const FROM_REGISTER: u8 = 0x08;

/// A program being written.
#[derive(Default)]
pub(crate) struct Assembler {
    code: Vec<Instruction>,
    label_positions: Vec<usize>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    /// New labels, each of which must be [placed](Self::place) once.
    pub(crate) fn labels<const N: usize>(&mut self) -> [Label; N] {
        let first = self.label_positions.len();
        self.label_positions.resize(first + N, 0);
        std::array::from_fn(|index| Label(first + index))
    }

    /// Puts `label` at the next instruction.
    pub(crate) fn place(&mut self, label: Label) {
        self.label_positions[label.0] = self.code.len();
    }

    /// `target = value`
    pub(crate) fn set(&mut self, target: Register, value: impl Into<Operand>) {
        self.apply(target, Operation::Move, value);
    }

    /// `target = target <operation> value`
    pub(crate) fn apply(
        &mut self,
        target: Register,
        operation: Operation,
        value: impl Into<Operand>,
    ) {
        self.emit_with(ARITHMETIC | operation as u8, target, value.into());
    }

    /// `target = stack + offset`
    pub(crate) fn set_to_stack(&mut self, target: Register, offset: i16) {
        self.set(target, Register::Stack);
        self.apply(target, Operation::Add, i32::from(offset));
    }

    /// `target = map`
    pub(crate) fn set_to_map(&mut self, target: Register, map: &Map) {
        const CONSTANT_IS_MAP_FD: u8 = 1;
        self.emit(LOAD_WIDE_CONSTANT, target as u8, CONSTANT_IS_MAP_FD, 0, map.fd.as_raw_fd());
        self.emit(0, 0, 0, 0, 0);
    }

    /// `target = *(base + offset)`
    pub(crate) fn load(&mut self, width: Width, target: Register, base: Register, offset: i16) {
        self.emit(LOAD | width as u8, target as u8, base as u8, offset, 0);
    }

    /// `*(base + offset) = value`
    pub(crate) fn store(
        &mut self,
        width: Width,
        base: Register,
        offset: i16,
        value: impl Into<Operand>,
    ) {
        let (opcode, source, constant) = match value.into() {
            Operand::Register(source) => (STORE_REGISTER, source as u8, 0),
            Operand::Constant(constant) => (STORE_CONSTANT, 0, constant),
        };
        self.emit(opcode | width as u8, base as u8, source, offset, constant);
    }

    /// `old = *(base + offset); *(base + offset) += amount`, in one step, on 64 bits.
    pub(crate) fn fetch_add(&mut self, old: Register, base: Register, offset: i16, amount: i32) {
        const FETCH_AND_ADD: i32 = 0x01;
        self.set(old, amount);
        self.emit(ATOMIC | Width::U64 as u8, base as u8, old as u8, offset, FETCH_AND_ADD);
    }

    /// `goto label`
    pub(crate) fn jump(&mut self, label: Label) {
        self.jumps.push((self.code.len(), label));
        self.emit(JUMP, 0, 0, 0, 0);
    }

    /// `if left <condition> right goto label`
    pub(crate) fn jump_if(
        &mut self,
        left: Register,
        condition: Condition,
        right: impl Into<Operand>,
        label: Label,
    ) {
        self.jumps.push((self.code.len(), label));
        self.emit_with(JUMP | condition as u8, left, right.into());
    }

    /// `R0 = helper(R1, ...)`
    pub(crate) fn call(&mut self, helper: Helper) {
        self.emit(CALL, 0, 0, 0, helper as i32);
    }

    /// `R0 = &map[key]`, or 0, for the key at an offset on the stack.
    pub(crate) fn look_up(&mut self, map: &Map, key: i16) {
        self.set_to_map(Register::R1, map);
        self.set_to_stack(Register::R2, key);
        self.call(Helper::MapLookup);
    }

    /// `R0 = &array[index]`, or else `goto missing`. It overwrites four bytes of stack at `scratch`.
    pub(crate) fn find_entry(
        &mut self,
        array: &Map,
        index: impl Into<Operand>,
        scratch: i16,
        missing: Label,
    ) {
        self.store(Width::U32, Register::Stack, scratch, index);
        self.look_up(array, scratch);
        self.jump_if(Register::R0, Condition::Equal, 0, missing);
    }

    /// `return value`
    pub(crate) fn exit_with(&mut self, value: impl Into<Operand>) {
        self.set(Register::R0, value);
        self.emit(EXIT, 0, 0, 0, 0);
    }

    pub(super) fn finish(mut self) -> Vec<Instruction> {
        for (position, Label(label)) in self.jumps {
            self.code[position].offset = self.label_positions[label] as i16 - position as i16 - 1;
        }
        self.code
    }

    fn emit_with(&mut self, opcode: u8, target: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => {
                self.emit(opcode | FROM_REGISTER, target as u8, source as u8, 0, 0)
            }
            Operand::Constant(constant) => self.emit(opcode, target as u8, 0, 0, constant),
        }
    }

    fn emit(&mut self, opcode: u8, target: u8, source: u8, offset: i16, constant: i32) {
        self.code.push(Instruction { opcode, registers: source << 4 | target, offset, constant });
    }
}
