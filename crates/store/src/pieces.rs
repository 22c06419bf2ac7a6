//! Splits work on the outbox into statements that are each short.

use crate::{
    EventFilter, Result, Store,
    backend::Backend,
    sql::{Param, Row, Rows, Statement, sql},
};

pub(crate) const PIECE: usize = 1024;

pub(crate) enum Piece {
    /// First and last included.
    Stretch(i64, i64),
    Listed(Vec<i64>),
}

impl Piece {
    /// SQL: the event `o` is in it.
    pub fn condition(&self, backend: &dyn Backend, statement: &mut Statement) -> String {
        match self {
            Self::Stretch(first, last) => {
                format!("o.seq BETWEEN {} AND {}", statement.bind(*first), statement.bind(*last))
            }
            Self::Listed(seqs) => backend.is_in("o.seq", &statement.bind(Param::ints(seqs.iter().copied()))),
        }
    }
}

impl Store {
    /// In order of `seq`. They hold just the events with the filter's ids, if it has any, and may hold others otherwise.
    pub(crate) async fn pieces(&self, filter: &EventFilter) -> Result<Vec<Piece>> {
        let (lists, is_chosen): (Vec<&[String]>, _) = match (&filter.ids[..], &filter.key) {
            ([], None) => return self.stretches().await,
            ([], Some(key)) => (vec![std::slice::from_ref(key)], self.0.is_in_hashed("o.key", "$1")),
            (ids, _) => (ids.chunks(PIECE).collect(), self.0.is_in("o.id", "$1")),
        };
        let mut seqs: Vec<i64> = Vec::new();
        for list in lists {
            let select = sql!("SELECT o.seq FROM estorno.outbox o WHERE {is_chosen}", Param::texts(list));
            seqs.extend(self.0.read(select).await?.decode(Row::take::<i64>)?);
        }
        seqs.sort_unstable();
        seqs.dedup();
        Ok(seqs.chunks(PIECE).map(|seqs| Piece::Listed(seqs.to_vec())).collect())
    }

    async fn stretches(&self) -> Result<Vec<Piece>> {
        let newest = sql!("SELECT coalesce(max(seq), 0) FROM estorno.outbox");
        let (newest, mut pieces, mut first): (i64, _, _) =
            (self.0.read(newest).await?.one()?.take()?, Vec::new(), 0);
        while first <= newest {
            let next = sql!(
                "SELECT seq FROM estorno.outbox WHERE seq >= $1 ORDER BY seq LIMIT 1 OFFSET {PIECE}",
                first
            );
            let next = self.0.read(next).await?.decode(Row::take)?.pop().unwrap_or(newest + 1);
            pieces.push(Piece::Stretch(first, next - 1));
            first = next;
        }
        Ok(pieces)
    }
}
