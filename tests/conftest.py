import contextlib
import os

import anyio
import msgspec
import pytest

from sojourn_server import clock
from sojourn_server.store import Store
from sojourn_server.store.store import is_postgres
from sojourn_server.testing import ScriptedServer
from tests import postgres
from tests.harness import Client, ServerProcess

# With SOJOURN_TEST_POSTGRES set, these suites run on PostgreSQL.
ON_EITHER_STORE = {
    "abuse",
    "access",
    "acting",
    "change",
    "conversation",
    "delegation",
    "erasure",
    "faults",
    "fuzz",
    "history",
    "ledger",
    "loops",
    "reload",
    "web",
    "webhooks",
    "workers",
    "workflows",
}
# All but these tests, which are about SQLite's files or about a server that has no peers.
SQLITE_ONLY = {
    "test_a_damaged_child_is_named_and_can_be_left_out",
    "test_a_bad_config_names_its_fault",
    "test_a_blob_lasts_as_long_as_any_fork_that_names_it",
    "test_a_brief_command_records_without_the_secret_and_a_replay_does_not",
    "test_a_call_that_another_node_forwards_is_not_charged_again",
    "test_a_cut_or_damaged_file_is_refused_and_leaves_nothing",
    "test_a_damaged_session_holds_up_no_other_and_can_be_deleted",
    "test_a_delete_erases_the_bytes_from_the_files",
    "test_a_full_disk_refuses_commands_and_loses_nothing",
    "test_a_plain_turn_reads_a_quota_once",
    "test_a_setup_is_encoded_and_stored_once_and_goes_with_its_last_session",
    "test_a_store_that_can_be_read_but_not_written_costs_no_worker_its_call",
    "test_an_import_is_found_where_format_1_wrote_the_labels_in_any_order",
    "test_an_import_that_is_killed_after_a_child_leaves_nothing_and_can_be_repeated",
    "test_deletion_stops_the_turn_and_leaves_no_trace_in_the_database_files",
    "test_no_secret_reaches_the_log_an_error_or_the_store",
    "test_serve_reports_a_failed_start_in_one_line",
}

# No test may reach a cloud's metadata address, or use the account or gateway of whoever runs it.
# This is done on import, because Google's library reads some of these only once.
VENDORS = ("ANTHROPIC_", "AWS_", "AZURE_", "CLOUD_ML_", "GCE_", "GOOGLE_", "OLLAMA_", "OPENAI_")
for name in [name for name in os.environ if name.startswith((*VENDORS, "IDENTITY_", "MSI_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "CLOUDSDK_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
}

# pytest parses anyio's backend at its first use. In the middle of a run, a finalizer that formats a
# traceback can interrupt that parse, which Python 3.11 answers with a SystemError.
anyio.run(anyio.sleep, 0)

collect_ignore_glob = [] if postgres.URL else ["cluster", "*/test_postgres.py"]


@pytest.fixture(autouse=bool(postgres.URL))
def _on_postgres(request):
    if request.path.parent.name not in ON_EITHER_STORE or request.function.__name__ in SQLITE_ONLY:
        yield
        return
    open_store = Store.open
    with postgres.StandIns() as stand_ins, pytest.MonkeyPatch.context() as patch:

        async def open_stand_in(config):
            if is_postgres(config.store):
                return await open_store(config)
            settings = stand_ins.settings(config.path(config.store))
            msgspec.structs.force_setattr(config, "advertise", settings["advertise"])
            return await open_store(msgspec.structs.replace(config, **settings))

        patch.setattr(Store, "open", open_stand_in)
        patch.setattr(ServerProcess, "stand_ins", stand_ins)
        patch.setattr(clock, "follow", lambda *_: None)  # tests set the clock themselves
        yield


@pytest.fixture
async def serve():
    """`client, model = await serve(script, **config)`: a server that lasts for the test."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(script=None, **config):
            server = await stack.enter_async_context(ScriptedServer(script, **config))
            return await stack.enter_async_context(Client(server.address)), server.model

        yield start
