{# The state of a mixclust_model: the options, names and SELECT in its config, and those stored with its table. #}

{# Return the config under meta.mixclust. #}
{% macro _get_settings() %}
  {% set old_settings = {} %}
  {% for name in ('options', 'watermark') if model.config.get(name) is not none %}
    {% do old_settings.update({name: model.config.get(name)}) %}
  {% endfor %}
  {% if old_settings %}
    {% do mixclust._raise_error(
      "The config of " ~ model.name ~ " has " ~ old_settings | join(' and ') ~ " outside meta; write meta="
      ~ fromjson(tojson({'mixclust': old_settings})) ~ " instead. The stored model needs no refit.") %}
  {% endif %}
  {% set settings = config.meta_get('mixclust', {}) %}
  {% if settings is not mapping or settings | reject('in', ['options', 'watermark']) | list %}
    {% do mixclust._raise_error(
      "meta.mixclust must look like {'options': {'k': 5}, 'watermark': 'loaded_at'}, but it is " ~ settings ~ ".") %}
  {% endif %}
  {{ return(settings) }}
{% endmacro %}


{# Validate the config, and return its state. #}
{% macro _build_configured_state() %}
  {% set settings = mixclust._get_settings() %}
  {% set given = settings.get('options', {}) %}
  {% if given is not mapping or given.get('names', {}) is not mapping %}
    {% do mixclust._raise_error("options must look like {'k': 5, 'names': {'1': 'loyal'}}, but it is " ~ given ~ ".") %}
  {% endif %}
  {% set option_names = mixclust._list_fit_options() | reject('in', ['previous', 'inherit']) | list %}
  {% for name in option_names if model.config.get(name) is not none %}
    {% do mixclust._raise_error(
      name ~ " has no effect as a config of its own; write meta="
      ~ {'mixclust': {'options': {name: model.config.get(name)} } } ~ ".") %}
  {% endfor %}
  {% for name in given if option_names and name not in option_names + ['new_objects'] %}
    {% do mixclust._raise_error(
      "A mixclust_model has no option '" ~ name ~ "'. The options are " ~ option_names | join(', ') ~ ".") %}
  {% endfor %}

  {% set options, names = {}, {} %}
  {% for name, value in dict(given, watermark=settings.get('watermark')).items()
       if value is not none and name not in ('names', 'new_objects') %}
    {% do options.update({name: value | string if value.isoformat is defined else value}) %}
  {% endfor %}
  {% for id, name in given.get('names', {}).items() %}
    {% if id is not string %}
      {# dbt cannot log any event of a model that has such a key, so the error alone would not be shown. #}
      {% set message = "names has the id " ~ id ~ ", but dbt needs text keys in meta; write '" ~ id ~ "'." %}
      {% do print('mixclust: ' ~ model.name ~ ': ' ~ message) %}
      {% do mixclust._raise_error(message) %}
    {% endif %}
    {% do names.update({id | string: name | string}) %}
  {% endfor %}
  {# Hash the uncompiled code, so that a var or the current date in it does not count as a change. #}
  {% set config_or_whitespace = '(?s)\\{\\{-?\\s*config\\(.*?\\)\\s*-?\\}\\}|\\s' %}
  {% set select = modules.re.sub(config_or_whitespace, '', mixclust._strip_comments(model.raw_code)) %}
  {{ return({'options': fromjson(tojson(options)), 'names': names, 'select': local_md5(select)}) }}
{% endmacro %}


{# Return the stored state: none if `table` is not a model, and {} if this materialization did not store it. #}
{% macro _fetch_stored_state(table) %}
  {% if table is none or not table.is_table %}
    {{ return(none) }}
  {% endif %}
  {% set columns = mixclust._fetch_column_names(table) %}
  {% if 'dbt_state' not in columns %}
    {{ return({} if mixclust._has_model_columns(columns) else none) }}
  {% endif %}
  {% set query = "select coalesce(max(" ~ mixclust._quote_identifier('dbt_state') ~ "), '{}') from " ~ table %}
  {{ return(fromjson(run_query(query).rows[0][0])) }}
{% endmacro %}


{# Return whether `table` is a model. A relation that is not built yet, as under `dbt compile`, is none. #}
{% macro _is_model(table) %}
  {% if table.identifier is defined and not table.is_cte and load_cached_relation(table) is none %}
    {{ return(false) }}
  {% endif %}
  {{ return(mixclust._has_model_columns(mixclust._fetch_column_names(table))) }}
{% endmacro %}


{% macro _has_model_columns(columns) %}
  {% set columns = columns | map('lower') | list %}
  {{ return('model_id' in columns and 'format_version' in columns and 'deviation_sq' in columns) }}
{% endmacro %}


{# Raise an error if the options have changed since the fit, and warn if the SELECT has. #}
{% macro _validate_unchanged(stored, configured) %}
  {% set hint = "with " ~ mixclust._format_command('refit') ~ ", which keeps ids and names." %}
  {% if not stored %}
    {% do mixclust._raise_error(
      model.name ~ " was not fitted as a mixclust_model, so its options may differ. Refit it once " ~ hint) %}
  {% endif %}
  {% set changes = [] %}
  {% for name in dict(stored.options, **configured.options)
       if stored.options.get(name) != configured.options.get(name) %}
    {% do changes.append(
      name ~ ' was ' ~ stored.options.get(name, 'omitted') ~ ' and is ' ~ configured.options.get(name, 'omitted')) %}
  {% endfor %}
  {% if changes %}
    {% do mixclust._raise_error(
      "The options of " ~ model.name ~ " have changed since its fit: " ~ changes | join('; ')
      ~ ". Undo that, or refit it " ~ hint) %}
  {% elif stored.select != configured.select %}
    {% do exceptions.warn(
      "mixclust: The SELECT of " ~ model.name ~ " has changed since its fit. Refit it " ~ hint) %}
  {% endif %}
{% endmacro %}
