"""Keeps every open sequence on a replica, whichever is alive, and routes rows to their sessions."""

import itertools
import time
from collections import Counter
from dataclasses import replace

from onward.engine.metrics import Metrics
from onward.engine.poison import PoisonDetector
from onward.engine.routing import Place, Route, Router
from onward.engine.session import RequestStream
from onward.engine.ticket import Rows, SequenceState
from onward.errors import RequestError
from onward.replicas.replica import Replica, ReplicaLost
from onward_protocol.errors import OnwardError, WorkerError
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Cancel, PrefillStart, Progress, RequestFailure


class Dispatcher:
    def __init__(self, metrics: Metrics) -> None:
        self.sessions: dict[SequenceState, RequestStream] = {}
        """Of every open ticket, oldest first."""
        self.tenant_loads = Counter[str]()
        self.replicas: dict[int, Replica] = {}
        """Those that serve, by index."""
        self._places: list[Place] = []
        self._sent: dict[int, SequenceState] = {}
        self._routes: dict[SequenceState, Route] = {}
        self._metrics, self._blame, self._router = metrics, PoisonDetector(), Router()
        self._request_ids = itertools.count()

    def count_sent(self, index: int) -> int:
        return sum(place.sequences for place in self._places if place.replica == index)

    def open(self, ticket: SequenceState, session: RequestStream) -> None:
        self.sessions[ticket], session.tickets[ticket] = session, None
        self.tenant_loads[session.caller.tenant] += 1
        self.send(ticket)

    def close(self, ticket: SequenceState) -> None:
        if session := self.sessions.pop(ticket, None):
            del session.tickets[ticket]
            self.tenant_loads[tenant := session.caller.tenant] -= 1
            if not self.tenant_loads[tenant]:
                del self.tenant_loads[tenant]
            self.withdraw(ticket)

    def send(self, ticket: SequenceState) -> None:
        """Unless it is on a replica already, or must wait for one, its reader or a suspect."""
        session, blame = self.sessions[ticket], self._blame
        if ticket.request_id is not None or (session.paused and not blame.is_suspect(ticket)):
            return
        if places := [place for place in self._places if blame.allows(ticket, place.replica)]:
            ticket.request_id, ticket.chunk_start = next(self._request_ids), None
            submit = ticket.remainder(ticket.request_id, session.caller, session.cache_scope)
            route = session.route = self._router.open(submit, places, session.route)
            self._sent[ticket.request_id], self._routes[ticket] = ticket, route
            place = route.place
            self.replicas[place.replica].send(replace(submit, data_rank=place.data_rank))

    def withdraw(self, ticket: SequenceState) -> None:
        """Take it off its replica. If it was a suspect, nobody waits for its trial any longer."""
        if ticket.request_id is not None:
            self.replicas[self._routes[ticket].place.replica].send(Cancel(ticket.request_id))
        self._forget(ticket)
        if self._blame.clear(ticket):
            self._send_all()

    def attach(self, index: int, replica: Replica, limits: WorkerInfo, data_ranks: int) -> None:
        self.replicas[index] = replica
        self._places += [Place(index, data_rank, limits) for data_rank in range(data_ranks)]
        self._send_all()

    def detach(self, index: int, cause: ReplicaLost) -> None:
        """The replica has crashed, or has failed to start."""
        if self.replicas.pop(index, None):
            self._places = [place for place in self._places if place.replica != index]
            self._investigate(index, cause)
        else:
            self._blame.release(index)
        self._send_all()

    def stop_waiting_for(self, index: int) -> None:
        """What is held for this replica's successor moves, if it has anywhere to go."""
        if self.replicas and index in self._blame.held.values():
            self._blame.release(index)
            self._send_all()

    def fail_all(self, cause: OnwardError) -> None:
        for session in set(self.sessions.values()):
            session.fail(cause)

    def receive(self, message: Progress | PrefillStart | RequestFailure) -> None:
        match message:
            case Progress():
                self._distribute(message)
            case PrefillStart(request_ids, positions):
                for request_id, position in zip(request_ids.tolist(), positions, strict=True):
                    if ticket := self._sent.get(request_id):
                        self._note_reading(ticket, int(position))
            case RequestFailure(request_id, reason, request_at_fault):
                if ticket := self._sent.get(request_id):
                    error = RequestError(reason) if request_at_fault else WorkerError(reason)
                    self.sessions[ticket].fail(error)

    def _distribute(self, step: Progress) -> None:
        output, end = step.output, 0
        tokens = [] if output.tokens is None else output.tokens.tolist()
        for request_id, count, finish in zip(
            step.request_ids.tolist(), step.row_counts.tolist(), step.finish.tolist(), strict=True
        ):
            start, end = end, end + count
            if ticket := self._sent.get(request_id):
                session = self.sessions[ticket]
                ticket.rows += count
                ticket.tokens.extend(tokens[start:end])
                if finish:
                    self._forget(ticket)
                    self.close(ticket)
                elif ticket in self._blame.held:
                    self._acquit(ticket)
                session.put(Rows(ticket, output, range(start, end), finish))

    def _investigate(self, index: int, cause: ReplicaLost) -> None:
        sent = [ticket for ticket, route in self._routes.items() if route.place.replica == index]
        for ticket in sent:
            self._forget(ticket)
        if cause.cut_off:
            return
        running = [ticket for ticket in sent if ticket.chunk_start is not None] or sent
        # A prompt that was being read is the likeliest cause, and would crash the next replica too.
        doubtful = {self.sessions[t] for t in running if cause.crashed and t.is_reading}
        self._blame.held |= {t: index for t in sent if self.sessions[t] in doubtful}
        for guilty in self._blame.crashed(index, running):
            message = f"this request crashed the model repeatedly while running alone: {cause}"
            self.sessions[guilty].fail(WorkerError(message))

    def _acquit(self, ticket: SequenceState) -> None:
        """It has got further. It makes way for the next suspect, or else everyone joins it."""
        if len(self._blame.suspects[self._blame.held[ticket]]) > 1:
            self.withdraw(ticket)
        elif self._blame.clear(ticket):
            self._send_all()

    def _note_reading(self, ticket: SequenceState, position: int) -> None:
        ticket.chunk_start = position
        if ticket.cached_tokens is None:
            ticket.cached_tokens = position
            self._metrics.queue_time.observe(time.monotonic() - ticket.created)

    def _forget(self, ticket: SequenceState) -> None:
        if ticket.request_id is not None:
            del self._sent[ticket.request_id]
            self._router.close(self._routes.pop(ticket))
            ticket.request_id = None

    def _send_all(self) -> None:
        for ticket in self.sessions:
            self.send(ticket)
