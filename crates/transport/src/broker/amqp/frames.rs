//! Makes a delivery's frames fit for the client to parse.
//!
//! RabbitMQ passes on any bytes as an id, a routing key or a header's name, and the client drops its connection at
//! one that is not UTF-8. So each such string becomes base64 before the client sees it.

use base64::{Engine, prelude::BASE64_STANDARD};
use estorno_core::text::stable_hash;

pub(super) const HEAD_BYTES: usize = 7;
const METHOD: u8 = 1;
const CONTENT_HEADER: u8 = 2;
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
const FRAME_END: u8 = 0xCE;
/// The client refuses tables that are nested deeper.
const DEPTH: usize = 64;

#[derive(Clone, Copy)]
enum Field {
    Text,
    Bytes(usize),
    Table,
}

/// In the order of their flags, from the highest bit.
const PROPERTIES: [Field; 14] = {
    use Field::*;
    [Text, Text, Table, Bytes(1), Bytes(1), Text, Text, Text, Text, Bytes(8), Text, Text, Text, Text]
};

/// A frame that it cannot follow is left for the client to refuse.
pub(super) fn mend(frame: Vec<u8>) -> Vec<u8> {
    let mut copier = Copier { rest: &frame[HEAD_BYTES..frame.len() - 1], out: Vec::new() };
    let copied = match frame[0] {
        METHOD if copier.rest.starts_with(&BASIC_DELIVER) => copier.delivery(),
        CONTENT_HEADER => copier.properties(),
        _ => None,
    };
    match copied.filter(|()| copier.rest.is_empty()) {
        Some(()) => {
            [&frame[..3], &(copier.out.len() as u32).to_be_bytes(), &copier.out, &[FRAME_END]].concat()
        }
        None => frame,
    }
}

struct Copier<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
}

impl<'a> Copier<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    fn take_long(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(self.take(4)?.try_into().ok()?);
        self.take(length as usize)
    }

    fn put_long(&mut self, bytes: &[u8]) {
        self.out.extend((bytes.len() as u32).to_be_bytes().iter().chain(bytes));
    }

    fn bytes(&mut self, count: usize) -> Option<()> {
        self.take(count).map(|bytes| self.out.extend(bytes))
    }

    fn text(&mut self) -> Option<()> {
        let length = self.take(1)?[0];
        let bytes = self.take(length.into())?;
        let text = str::from_utf8(bytes).map_or_else(|_| BASE64_STANDARD.encode(bytes), str::to_owned);
        // The hash keeps apart two long ones that begin alike.
        let text = if text.len() > 255 { format!("{text:.239}{:016x}", stable_hash(bytes)) } else { text };
        self.out.extend([text.len() as u8].iter().chain(text.as_bytes()));
        Some(())
    }

    fn delivery(&mut self) -> Option<()> {
        self.bytes(BASIC_DELIVER.len())?;
        // The consumer's tag; the delivery's tag and a flag; the exchange; the routing key.
        self.text().and(self.bytes(9)).and(self.text()).and(self.text())
    }

    fn properties(&mut self) -> Option<()> {
        // The class, a weight and the body's size come first.
        let flags = u16::from_be_bytes(self.rest.get(12..14)?.try_into().ok()?);
        self.bytes(14)?;
        let mut present = (0..).zip(PROPERTIES).filter(|(bit, _)| flags & (0x8000 >> bit) != 0);
        present.try_for_each(|(_, field)| match field {
            Field::Text => self.text(),
            Field::Bytes(count) => self.bytes(count),
            Field::Table => self.collection(true, DEPTH),
        })
    }

    /// A table, or an array. One that is too deep becomes empty.
    fn collection(&mut self, has_names: bool, depth: usize) -> Option<()> {
        let mut inner = Copier { rest: self.take_long()?, out: Vec::new() };
        while depth > 1 && !inner.rest.is_empty() {
            if has_names {
                inner.text()?;
            }
            inner.value(depth - 1)?;
        }
        self.put_long(&inner.out);
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        let kind = *self.rest.first()?;
        self.bytes(1)?;
        match kind {
            b'V' => Some(()),
            b't' | b'b' | b'B' => self.bytes(1),
            b's' | b'u' | b'U' => self.bytes(2),
            b'I' | b'i' | b'f' => self.bytes(4),
            b'D' => self.bytes(5),
            b'l' | b'L' | b'd' | b'T' => self.bytes(8),
            b'S' | b'x' => self.take_long().map(|bytes| self.put_long(bytes)),
            b'A' | b'F' => self.collection(kind == b'F', depth),
            _ => None,
        }
    }
}
