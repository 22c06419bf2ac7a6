//! A node's connections, shared so that no kind of work can take them all.

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use estorno_core::error::{Kind, Result};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    access::{DEADLINE, SHARES, Share},
    error::unavailable,
};

const CONNECTIONS: usize = 10;
/// After the server has refused a connection, the pool tries for one more this often.
const GROWTH_GAP: Duration = Duration::from_secs(10);
const REFUSAL_PAUSE: Duration = Duration::from_millis(50);
/// After the server has refused a connection, one that has been idle this long is closed, for an operator to use.
const SPARE_AFTER: Duration = Duration::from_secs(1);
const CANCEL_PATIENCE: Duration = Duration::from_secs(2);

/// One server's way to make and end connections.
pub(crate) trait Connector: Send + Sync + 'static {
    type Session: Send + 'static;

    /// Fails as [`Kind::TooManyConnections`] at the server's limit.
    fn connect(&self) -> impl Future<Output = Result<Self::Session>> + Send;
    fn is_closed(session: &Self::Session, idle: Duration) -> bool;
    /// Ends a session whose statement may still be running.
    fn cancel(session: Self::Session) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Pool<C: Connector> {
    connector: C,
    state: Mutex<State<C>>,
    /// Only the first waiter of each share looks at the state.
    lines: [tokio::sync::Mutex<()>; SHARES],
    changed: Notify,
}

struct State<C: Connector> {
    /// Each with the time at which it was put back. The newest is taken first.
    idle: Vec<(C::Session, Instant)>,
    /// Those that are connected, idle or not.
    open: usize,
    /// By share, with the connections that are being made.
    busy: [usize; SHARES],
    is_present: [bool; SHARES],
    waiting_since: [Option<Instant>; SHARES],
    /// How many were open when the server last refused one, and when that was.
    refused: Option<(usize, Instant)>,
}

impl<C: Connector> State<C> {
    /// At the server's limit it leaves one connection for an operator's command, if each share still has one.
    fn size(&self) -> usize {
        let Some((open, at)) = self.refused else { return CONNECTIONS };
        let shares = self.is_present[..Share::Upkeep as usize].iter().filter(|present| **present).count();
        let grown = at.elapsed().div_duration_f64(GROWTH_GAP) as usize;
        CONNECTIONS.min((open - usize::from(open > shares)).max(1) + grown)
    }

    /// In a small pool, upkeep takes turns with the routes.
    fn account(&self, share: usize) -> usize {
        if share == Share::Upkeep as usize && self.size() <= SHARES { Share::Routes as usize } else { share }
    }

    fn has_room_for(&self, share: usize) -> bool {
        let mut busy = [None; SHARES];
        for other in (0..SHARES).filter(|&other| self.is_present[other] || other == share) {
            *busy[self.account(other)].get_or_insert(0) += self.busy[other];
        }
        let free = self.size().saturating_sub(self.busy.iter().sum());
        let reserved = busy.iter().filter(|busy| **busy == Some(0)).count();
        free > if busy[self.account(share)] == Some(0) { 0 } else { reserved }
    }

    fn take_idle(&mut self) -> Option<C::Session> {
        let is_scarce = self.refused.is_some();
        let must_close = |(session, since): &mut (C::Session, Instant)| {
            C::is_closed(session, since.elapsed()) || (is_scarce && since.elapsed() >= SPARE_AFTER)
        };
        self.open -= self.idle.extract_if(.., must_close).count();
        self.idle.pop().map(|(session, _)| session)
    }

    fn is_next(&self, share: usize) -> bool {
        let is_ahead = |other: usize| {
            let since = self.waiting_since[other];
            since.is_some() && since < self.waiting_since[share] && self.has_room_for(other)
        };
        self.has_room_for(share) && !(0..SHARES).any(is_ahead)
    }
}

impl<C: Connector> Pool<C> {
    pub fn new(connector: C) -> Arc<Self> {
        Arc::new(Self {
            connector,
            state: Mutex::new(State {
                idle: Vec::new(),
                open: 0,
                busy: [0; SHARES],
                is_present: [false; SHARES],
                waiting_since: [None; SHARES],
                refused: None,
            }),
            lines: Default::default(),
            changed: Notify::new(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State<C>> {
        self.state.lock().expect("no panic holds this lock")
    }

    pub fn reserve_for(&self, share: Share) {
        self.state().is_present[share as usize] = true;
    }

    /// When one connection has gone silent, the others are likely to be silent too.
    pub fn close_idle(&self) {
        let mut state = self.state();
        state.open -= std::mem::take(&mut state.idle).len();
    }

    pub async fn take(self: &Arc<Self>, share: Share) -> Result<Connection<C>> {
        let started = Instant::now();
        let mut cause = format!("no connection came free within {DEADLINE:?}");
        while let Some(left) = DEADLINE.checked_sub(started.elapsed())
            && let Ok(mut connection) = timeout(left, self.wait_for_turn(share as usize)).await
        {
            if connection.session.is_some() {
                return Ok(connection);
            }
            match self.connector.connect().await {
                Ok(session) => {
                    self.state().open += 1;
                    connection.session = Some(session);
                    return Ok(connection);
                }
                Err(refusal) if refusal.is(Kind::TooManyConnections) => cause = refusal.to_string(),
                Err(error) => return Err(error),
            }
            let open = self.state().open;
            self.state().refused = Some((open, Instant::now()));
            drop(connection);
            sleep(REFUSAL_PAUSE).await;
        }
        Err(unavailable(cause))
    }

    /// With an idle session, if there is one.
    async fn wait_for_turn(self: &Arc<Self>, share: usize) -> Connection<C> {
        let _first = self.lines[share].lock().await;
        self.state().waiting_since[share] = Some(Instant::now());
        let _waiting = Waiting(self, share);
        loop {
            let changed = self.changed.notified();
            {
                let mut state = self.state();
                if state.is_next(share) {
                    state.busy[share] += 1;
                    return Connection { pool: self.clone(), share, session: state.take_idle() };
                }
            }
            // The pool also grows with time.
            let _ = timeout(GROWTH_GAP / 10, changed).await;
        }
    }
}

struct Waiting<'a, C: Connector>(&'a Pool<C>, usize);

impl<C: Connector> Drop for Waiting<'_, C> {
    fn drop(&mut self) {
        self.0.state().waiting_since[self.1] = None;
        self.0.changed.notify_waiters();
    }
}

/// Unless it is put back, dropping it cancels its statement and closes it. So an error or a cancelled future
/// never leaves a transaction open, or a statement waiting for a lock.
pub(crate) struct Connection<C: Connector> {
    pool: Arc<Pool<C>>,
    share: usize,
    session: Option<C::Session>,
}

impl<C: Connector> Connection<C> {
    pub fn put_back(mut self) {
        let session = self.session.take();
        let mut state = self.pool.state();
        if state.open > state.size() {
            state.open -= 1
        } else {
            state.idle.extend(session.zip(Some(Instant::now())))
        }
    }
}

impl<C: Connector> Deref for Connection<C> {
    type Target = C::Session;

    fn deref(&self) -> &C::Session {
        self.session.as_ref().expect("it is present until put back or dropped")
    }
}

impl<C: Connector> DerefMut for Connection<C> {
    fn deref_mut(&mut self) -> &mut C::Session {
        self.session.as_mut().expect("it is present until put back or dropped")
    }
}

impl<C: Connector> Drop for Connection<C> {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        state.busy[self.share] -= 1;
        state.open -= usize::from(self.session.is_some());
        drop(state);
        self.pool.changed.notify_waiters();
        if let (Some(session), Ok(runtime)) = (self.session.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async { timeout(CANCEL_PATIENCE, C::cancel(session)).await });
        }
    }
}
