//! Nodes, events, tokens and servers.

use allot_model::{
    ClusterView, Cursor, DrainView, EventView, Identity, NodeState, NodeView, Role, ServerIdentity,
    ServerRole, ServerView, TokenView, UserRemoved, UserView,
};

use super::field::{by_reference, messages, same_fields};
use super::same_variants;
use crate::proto;

same_variants!(NodeState, proto::node::State, "state of a node", [Ready, Lost, Faulty, Draining, Drained]);
same_variants!(Role, proto::identity::Role, "role", [User, Admin, Node, Adapter]);
same_variants!(ServerRole, proto::server::Role, "role", [Leader, Follower, Candidate, Learner, Unreachable]);

same_fields! { Cursor as proto::Cursor { epoch, index, ordinal } }
same_fields! { ServerIdentity as proto::ServerIdentity { id, name, address, peer_address, cluster, version } }

messages! {
    NodeView as proto::Node {
        name, pool, state, fault, drain, max_tasks, labels, taints, address, unenforced, capacity, usage, running,
        only_user, gpu_faults,
    };
    DrainView as proto::NodeDrain { deadline, done, unsaved, reason };
    EventView as proto::Event {
        cursor, time, kind, job, group, index, attempt, node, by, reason, exit_code, message,
    };
    Identity as proto::Identity { role, user, groups } check Identity::check;
    TokenView as proto::Token {
        id, identity, created_at, expires_at, pools, session_of, vouches, vouched_by, from_provider,
    };
    UserView as proto::User { user, groups, role, number, token_groups, tokens, linked, created_at };
    UserRemoved as proto::RemoveUserResponse { tokens, schedules, jobs, live_jobs };
    ClusterView as proto::Cluster { id, leader, version, servers, deletion_delay_seconds };
    ServerView as proto::Server {
        name, address, peer_address, role, applied, behind, clock_offset_seconds, clock_is_wrong, release, version,
    };
}

by_reference!(Identity as proto::Identity);
