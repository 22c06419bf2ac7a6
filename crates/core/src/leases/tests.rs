use std::time::Duration;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Nodes that review one roster in turn, and whose moves always succeed.
#[derive(Default)]
struct Nodes {
    roster: Roster,
    members: BTreeMap<String, Member>,
    now: Duration,
    acquired: i64,
    busy: Vec<String>,
}

impl Nodes {
    fn join(&mut self, id: &str, route_settings: u64) {
        let routes = ["a", "b", "c"].map(|route| (route_lease(route), route_settings));
        let leases = (0..16).map(shard_lease).chain(["capture".into()]).map(|name| (name, 0)).chain(routes);
        let started_at = Timestamp::UNIX_EPOCH + self.now;
        self.roster
            .nodes
            .insert(id.into(), Offer { started_at, leases: leases.collect(), ..Offer::default() });
        self.members.entry(id.into()).or_insert(Member::new(10 * SECOND)).renewed(id.into(), self.now);
        self.run(SECOND);
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.now += SECOND / 10;
            for (id, member) in &mut self.members {
                for change in member.review(&self.roster, self.now, |name| !self.busy.contains(&name.into()))
                {
                    match change {
                        Move::Release(name, _) => _ = self.roster.holders.remove(&name),
                        Move::Acquire(name) => {
                            self.acquired += 1;
                            let holder = Holder { node: id.clone(), token: Token(self.acquired) };
                            self.roster.holders.insert(name, holder);
                        }
                    }
                }
            }
        }
    }

    /// For each node, how many leases with this prefix it works on.
    fn open(&self, prefix: &str) -> Vec<usize> {
        let count = |member: &Member| {
            member.held().filter(|(name, _, open)| *open && name.starts_with(prefix)).count()
        };
        self.members.values().map(count).collect()
    }
}

#[test]
fn each_new_node_gets_an_even_share_and_no_lease_moves_in_vain() {
    let mut nodes = Nodes::default();
    ["1", "2", "3"].into_iter().for_each(|id| nodes.join(id, 0));
    nodes.run(60 * SECOND);
    assert_eq!(
        [nodes.open("sagas"), nodes.open("route"), nodes.open("capture")],
        [[6, 5, 5], [1, 1, 1], [1, 0, 0]]
    );
    assert_eq!(nodes.acquired, 20 + (8 + 1) + (5 + 1));
}

#[test]
fn a_stopping_node_gives_up_each_lease_as_it_falls_idle() {
    let mut nodes = Nodes::default();
    ["1", "2"].into_iter().for_each(|id| nodes.join(id, 0));
    nodes.busy = vec![shard_lease(9)];
    nodes.roster.nodes.get_mut("1").unwrap().leases.clear();
    nodes.run(5 * SECOND);
    assert_eq!(nodes.open(""), [0, 19]);
    nodes.busy.clear();
    nodes.run(SECOND);
    assert_eq!(nodes.open(""), [0, 20]);
}

#[test]
fn a_shard_with_a_long_call_goes_back_to_work_and_moves_later() {
    let mut nodes = Nodes { busy: vec![shard_lease(0)], ..Nodes::default() };
    ["1", "2"].into_iter().for_each(|id| nodes.join(id, 0));
    assert_eq!(nodes.open("sagas"), [8, 7]);
    nodes.run(12 * SECOND);
    assert_eq!(nodes.open("sagas"), [9, 7]);
    nodes.busy.clear();
    nodes.run(310 * SECOND);
    assert_eq!(nodes.open("sagas"), [8, 8]);
}

#[test]
fn a_route_goes_to_the_nodes_with_the_newest_settings_and_stays_there() {
    let mut nodes = Nodes::default();
    [("1", 7), ("2", 7), ("3", 8)].into_iter().for_each(|(id, settings)| nodes.join(id, settings));
    assert_eq!(nodes.open("route"), [0, 0, 3]);
    nodes.join("4", 8);
    assert_eq!(nodes.open("route"), [0, 0, 2, 1]);
}
