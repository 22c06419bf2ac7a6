//! Postgres's streaming replication protocol, on a connection that has logged in.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use estorno_core::error::{Error, Kind, Result};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_postgres::error::SqlState;
use tokio_util::task::AbortOnDropHandle;

use super::{
    login::{Socket, Wire, log_in, sql_state},
    pgoutput::{self, Message},
    publication::PUBLICATION,
};
use crate::{
    error::{self, corrupt},
    postgres::driver::Address,
};

/// Well within any `wal_sender_timeout` in use.
const FEEDBACK_GAP: Duration = Duration::from_millis(250);
/// One report in this many asks for a reply, so that an idle stream can be told from a silent one.
const REPORTS_PER_REPLY: u32 = 8;
/// Two positions and a time, which pgoutput's own messages make needless.
const DATA_HEADER_BYTES: usize = 24;

pub(super) enum Frame {
    Message(Message),
    /// Unless a transaction is being sent, all that committed before this position have been.
    Idle(u64),
}

#[derive(Default)]
struct Progress {
    received: AtomicU64,
    /// Zero once it has been reported.
    confirmed: AtomicU64,
}

pub(super) struct Replication {
    wire: Wire<ReadHalf<Box<dyn Socket>>>,
    progress: Arc<Progress>,
    /// A task of its own, so that Postgres hears from a reader that is busy.
    _feedback: AbortOnDropHandle<io::Result<()>>,
}

impl Replication {
    /// It starts at the LSN `from`, or at the slot's own position if that is later.
    pub async fn start(address: &Address, encoding: &str, slot: &str, from: &str) -> Result<Self> {
        let command = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names '{PUBLICATION}')"
        );
        let mut wire = log_in(address, encoding).await.map_err(failure_to_start)?;
        let start = async {
            wire.send(|out| frontend::query(&command, out)).await?;
            while wire.receive().await?.0 != b'W' {}
            Ok(())
        };
        let started =
            tokio::time::timeout(address.timeout, start).await.unwrap_or_else(|late| Err(late.into()));
        started.map_err(failure_to_start)?;
        let Wire { socket, buffer } = wire;
        let ((socket, writer), progress) = (tokio::io::split(socket), Arc::new(Progress::default()));
        let _feedback = AbortOnDropHandle::new(tokio::spawn(give_feedback(writer, progress.clone())));
        Ok(Self { wire: Wire { socket, buffer }, progress, _feedback })
    }

    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Frame> {
        loop {
            match self.wire.receive().await.map_err(unavailable)? {
                (b'd', data) => return frame(data),
                (b'c' | b'C', _) => return Err(unavailable(io::Error::other("Postgres ended the stream"))),
                _ => {}
            }
        }
    }

    /// Postgres may forget the WAL before `position`.
    pub fn confirm(&self, position: u64) {
        self.progress.confirmed.store(position, Relaxed);
    }

    /// A server that shuts down waits to hear this.
    pub fn note_received(&self, position: u64) {
        self.progress.received.store(position, Relaxed);
    }
}

fn frame(mut data: Bytes) -> Result<Frame> {
    match data.try_get_u8() {
        Ok(b'k') if data.len() >= size_of::<u64>() => Ok(Frame::Idle(data.get_u64())),
        Ok(b'w') if data.len() >= DATA_HEADER_BYTES => pgoutput::decode(data.split_off(DATA_HEADER_BYTES))
            .map(Frame::Message)
            .map_err(|error| corrupt(&error).caused_by(error)),
        _ => Err(corrupt("a message of the replication stream is unknown")),
    }
}

/// Postgres counts a reader as a synchronous standby only while its last report has a flushed position. So one that
/// has is followed at once by one that has none, in case `synchronous_standby_names` comes to match this reader.
async fn give_feedback(mut socket: WriteHalf<Box<dyn Socket>>, progress: Arc<Progress>) -> io::Result<()> {
    let mut reports = 0;
    loop {
        reports = (reports + 1) % REPORTS_PER_REPLY;
        let written = progress.received.load(Relaxed).to_be_bytes();
        let mut message = BytesMut::new();
        let confirmed = Some(progress.confirmed.swap(0, Relaxed)).filter(|position| *position > 0);
        for flushed in confirmed.into_iter().chain([0]) {
            // Written, flushed and applied; then no time, and whether to reply.
            frontend::CopyData::new(
                &[&b"r"[..], &written, &flushed.to_be_bytes(), &[0; 16], &[u8::from(reports == 0)]].concat()
                    [..],
            )?
            .write(&mut message);
        }
        socket.write_all(&message).await?;
        socket.flush().await?;
        tokio::time::sleep(FEEDBACK_GAP).await;
    }
}

fn unavailable(cause: io::Error) -> Error {
    error::unavailable(format_args!("for the WAL: {cause}")).caused_by(cause)
}

fn failure_to_start(cause: io::Error) -> Error {
    if cause.kind() != io::ErrorKind::InvalidInput {
        return unavailable(cause);
    }
    let error = Kind::Setup.error(format!("cannot connect for the WAL ({cause})"));
    let error = match sql_state(&cause) {
        Some(&SqlState::TOO_MANY_CONNECTIONS) => {
            error.with_fix("if that is the limit, raise `max_wal_senders` and restart Postgres")
        }
        // A pooler refuses the parameter `replication`, or passes the command on as SQL.
        Some(&SqlState::PROTOCOL_VIOLATION | &SqlState::SYNTAX_ERROR) => {
            error.with_fix("if `database` is a pooler, set `wal_database` to Postgres itself")
        }
        _ => error,
    };
    error.caused_by(cause)
}
