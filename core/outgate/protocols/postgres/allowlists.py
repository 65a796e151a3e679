"""The built-in functions, catalogue tables and settings that every rule permits.

A function is listed if it writes nothing, reads no file or user table, and runs no SQL that its arguments supply. A
catalogue table is listed if it describes the schema and holds no data, statistics about data, or password.
"""


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HARMLESS_FUNCTIONS = _split_names("""
    count sum avg min max array_agg string_agg bool_and bool_or every bit_and bit_or bit_xor any_value corr covar_pop
    covar_samp stddev stddev_pop stddev_samp variance var_pop var_samp regr_slope regr_intercept regr_r2 regr_count mode
    percentile_cont percentile_disc range_agg row_number rank dense_rank percent_rank cume_dist ntile lag lead
    first_value last_value nth_value

    abs cbrt ceil ceiling degrees div exp floor gcd lcm ln log log10 mod pi pow power radians round scale sign sqrt
    trunc width_bucket random sin cos tan asin acos atan atan2 num_nulls num_nonnulls

    ascii bit_length btrim char_length character_length chr concat concat_ws format initcap left length lower lpad ltrim
    md5 normalize is_normalized octet_length overlay position quote_ident quote_literal quote_nullable regexp_count
    regexp_instr regexp_like regexp_match regexp_matches regexp_replace regexp_split_to_array regexp_split_to_table
    regexp_substr repeat replace reverse right rpad rtrim split_part starts_with string_to_array string_to_table strpos
    substr substring to_hex translate upper encode decode convert_from convert_to sha224 sha256 sha384 sha512
    like_escape similar_to_escape to_char to_date to_number to_timestamp gen_random_uuid uuidv4 uuidv7 host masklen
    text name date int2 int4 int8 float4 float8 bool oid

    age clock_timestamp date_bin date_part date_trunc extract isfinite justify_days justify_hours justify_interval
    make_date make_interval make_time make_timestamp make_timestamptz now overlaps statement_timestamp timezone
    transaction_timestamp

    array_append array_cat array_dims array_fill array_length array_lower array_ndims array_position array_positions
    array_prepend array_remove array_replace array_to_string array_upper cardinality unnest generate_series
    generate_subscripts int4range int8range numrange daterange tsrange tstzrange isempty lower_inc upper_inc lower_inf
    upper_inf enum_range enum_first enum_last

    to_json to_jsonb row_to_json array_to_json json_agg jsonb_agg json_object_agg jsonb_object_agg json_build_array
    jsonb_build_array json_build_object jsonb_build_object json_object jsonb_object json_array_elements
    jsonb_array_elements json_array_elements_text jsonb_array_elements_text json_array_length jsonb_array_length
    json_each jsonb_each json_each_text jsonb_each_text json_extract_path jsonb_extract_path json_extract_path_text
    jsonb_extract_path_text json_object_keys jsonb_object_keys json_typeof jsonb_typeof json_strip_nulls
    jsonb_strip_nulls json_to_record jsonb_to_record json_to_recordset jsonb_to_recordset json_populate_record
    jsonb_populate_record json_populate_recordset jsonb_populate_recordset jsonb_set jsonb_insert jsonb_pretty
    jsonb_path_exists jsonb_path_match jsonb_path_query jsonb_path_query_array jsonb_path_query_first

    to_tsvector to_tsquery plainto_tsquery phraseto_tsquery websearch_to_tsquery ts_rank ts_rank_cd ts_headline
    setweight

    version current_database current_schema current_schemas current_setting pg_backend_pid pg_is_in_recovery pg_typeof
    pg_client_encoding pg_encoding_to_char format_type to_regclass to_regtype to_regnamespace obj_description
    col_description shobj_description pg_get_expr pg_get_constraintdef pg_get_indexdef pg_get_viewdef pg_get_triggerdef
    pg_get_ruledef pg_get_partkeydef pg_get_userbyid pg_get_serial_sequence pg_get_keywords pg_get_function_arguments
    pg_get_function_identity_arguments pg_get_function_result pg_get_statisticsobjdef_columns pg_table_is_visible
    pg_type_is_visible pg_function_is_visible pg_collation_is_visible pg_relation_is_publishable pg_partition_ancestors
    has_table_privilege has_column_privilege has_schema_privilege has_database_privilege pg_has_role pg_size_pretty
    pg_relation_size pg_table_size pg_total_relation_size pg_advisory_unlock_all system bernoulli
""") | {"information_schema._pg_expandarray"}

# The built-in functions that accept an entire row and reveal its content. `alias.f` calls them as `f(alias)`.
ROW_FUNCTIONS = _split_names("to_json to_jsonb row_to_json json_agg jsonb_agg array_agg concat record_out record_send")
# The output columns of the harmless functions that return records.
FUNCTION_COLUMNS = _split_names("key value ordinality word catcode relid x n")

CATALOGUE_TABLES = frozenset(
    f"pg_catalog.pg_{name}"
    for name in _split_names("""
        am attrdef attribute auth_members
        class collation constraint database depend description enum extension index indexes
        inherits language matviews namespace opclass partitioned_table policy prepared_statements cursors proc
        publication publication_namespace publication_rel range rewrite roles sequence settings statistic_ext tables
        tablespace timezone_names trigger type views
    """)
) | frozenset(
    f"information_schema.{name}"
    for name in _split_names("""
        check_constraints columns constraint_column_usage domains key_column_usage parameters referential_constraints
        routines schemata sequences table_constraints tables views
    """)
)

# They affect the format of values or the agent's own timeouts, and neither parsing nor name resolution.
HARMLESS_SETTINGS = _split_names("""
    application_name bytea_output client_min_messages datestyle default_transaction_isolation extra_float_digits
    idle_in_transaction_session_timeout intervalstyle jit lock_timeout statement_timeout timezone transaction_timeout
""")
# The sidecar sets these at login, so that the server reads a statement as the parser did.
PINNED_SETTINGS = {"client_encoding": "UTF8", "standard_conforming_strings": "on", "search_path": "public"}
TASK_SETTING = "outgate.task"


def is_setting_permitted(name: str, value: str | None) -> bool:
    """Whether the agent may set the lower-case `name`. A pinned setting accepts only the value that it has."""
    if name in PINNED_SETTINGS:
        aliases = {"utf8": "UTF8", "utf-8": "UTF8", "unicode": "UTF8"}
        return value is not None and aliases.get(value.lower(), value) == PINNED_SETTINGS[name]
    return name in HARMLESS_SETTINGS
